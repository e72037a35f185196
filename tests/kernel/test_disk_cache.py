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
