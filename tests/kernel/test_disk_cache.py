import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from braidflow.kernel import disk_cache
from tests.runtime.support import output_of

PROGRAM = "print((flow.ones(3) * 2).sum().item())"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BRAIDFLOW_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def identities(folder):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.iterdir()}


def test_processes_share_kernels_and_replace_damaged_ones(folder):
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(output_of, [PROGRAM] * 2)) == [["6.0"]] * 2
    before = identities(folder)
    damaged = folder / min(before)
    whole = damaged.read_bytes()
    damaged.write_bytes(whole[:-100])
    assert output_of(PROGRAM) == ["6.0"]
    after = identities(folder)
    assert len(after) > 1
    assert [name for name in after if after[name] != before[name]] == [damaged.name]
    assert damaged.read_bytes() == whole


@pytest.mark.parametrize(
    "damage", [lambda content: b"", lambda content: content[:-1], lambda content: content[:-1] + b"?"]
)
def test_a_damaged_entry_is_a_miss(folder, damage):
    disk_cache.write("key", b"code")
    assert disk_cache.read("key") == b"code"
    (folder / "key").write_bytes(damage((folder / "key").read_bytes()))
    assert disk_cache.read("key") is None


def test_an_entry_under_another_name_is_a_miss(folder):
    disk_cache.write("key", b"code")
    (folder / "key").rename(folder / "other")
    assert (disk_cache.read("key"), disk_cache.read("other")) == (None, None)


def test_a_folder_that_cannot_be_made_only_costs_time(folder):
    # A file in the way stops even the superuser.
    folder.write_text("")
    assert output_of(PROGRAM) == ["6.0"]


def test_a_failed_write_leaves_no_partial_file(folder):
    (folder / "key").mkdir(parents=True)
    disk_cache.write("key", b"code")
    assert (list(identities(folder)), disk_cache.read("key")) == (["key"], None)


def test_readers_never_see_half_of_a_concurrent_write(folder):
    codes = [bytes([number]) * 100_000 for number in range(4)]

    def write_and_read(code):
        disk_cache.write("key", code)
        return disk_cache.read("key") in codes

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, codes * 20))
    assert list(identities(folder)) == ["key"]


def test_a_full_disk_only_costs_time(folder):
    # Past this limit a write fails part-way, as it does on a full disk.
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    assert output_of(f"{limit}\n{PROGRAM}") == ["6.0"]
    assert not identities(folder)


def test_many_processes_fill_one_cold_cache(folder):
    program = """
        flow.manual_seed(0)
        layer = flow.nn.Conv2d(3, 8, 3)
        layer(flow.randn(2, 3, 9, 9)).relu().sum().backward()
        print(*layer.weight.grad.flatten().tolist())
    """
    with ThreadPoolExecutor(6) as pool:
        first, *others = pool.map(output_of, [program] * 6)
    assert len(first) == 216 and others == [first] * 5
    before = identities(folder)
    assert all(disk_cache.read(name) for name in before)
    assert output_of(program) == first and identities(folder) == before


@pytest.mark.parametrize("make", [os.mkfifo, lambda path: path.symlink_to("/dev/zero")])
def test_an_entry_that_never_ends_is_a_miss(folder, make):
    folder.mkdir()
    make(folder / "key")
    assert disk_cache.read("key") is None
    disk_cache.write("key", b"code")
    assert disk_cache.read("key") == b"code"


def test_the_oldest_entries_go_and_other_files_stay(folder, monkeypatch):
    names = [f"kernel_{number:032x}" for number in range(6)]
    for name in names[:5]:
        disk_cache.write(name, b"code")
    others, abandoned = ["notes.txt", f"model_{'f' * 32}"], f".{'0' * 32}.partial"
    for moment, name in enumerate([*others, abandoned, *names[:5]]):
        if name not in names:
            (folder / name).write_text("not an entry")
        os.utime(folder / name, (moment, moment))
    (folder / (unfinished := f".{'1' * 32}.partial")).touch()
    monkeypatch.setattr(disk_cache, "_MOST_BYTES", 3 * disk_cache._BLOCK_BYTES)
    disk_cache.write(names[5], b"code")
    assert set(identities(folder)) == {*others, unfinished, *names[3:]}
