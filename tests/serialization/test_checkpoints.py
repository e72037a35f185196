import collections
import io
import os
import stat
import threading
import zipfile

import pytest
import torch

import braidflow as flow
from tests.ops.exchange_support import DTYPE_NAMES, assert_undisturbed, counting, privately_ordered
from tests.support import assert_matches, run_program


@pytest.fixture(params=[(flow, torch), (torch, flow), (flow, flow)], ids=["to_torch", "from_torch", "ours"])
def libraries(request):
    return request.param


def transferred(libraries, make, **options):
    writer, reader = libraries
    file = io.BytesIO()
    writer.save(make(writer), file)
    file.seek(0)
    return reader.load(file, **{"weights_only": True, **options})


def small_model(m):
    return m.nn.Sequential(m.nn.Linear(3, 4), m.nn.BatchNorm1d(4), m.nn.ReLU())


def assorted(m):
    tensors = [counting(m, 2, 3).to(getattr(m, name)).t() for name in DTYPE_NAMES]
    odd = [
        m.tensor(1.5),
        m.zeros(0, 2),
        m.ones(1).expand(3),
        m.ones(2, 3, device="meta").t(),
        m.ones(1).requires_grad_(),
    ]
    plain = [None, "é", 2**70, 1.5, (1,), {2}, b"\xff", bytearray(b"a"), collections.Counter("aab")]
    return [*tensors, *odd, *plain, m.Size([2]), m.bfloat16, m.device("cuda:1"), m.nn.Parameter(m.ones(2), False)]


def test_values_keep_their_types_and_strides(libraries):
    for loaded, expected in zip(transferred(libraries, assorted), assorted(libraries[1]), strict=True):
        assert (type(loaded), repr(loaded)) == (type(expected), repr(expected))
        assert not hasattr(expected, "stride") or loaded.stride() == expected.stride()


def test_views_and_tied_weights_share_storage(libraries):
    def make(m):
        base = counting(m, 3, 4)
        weight = m.nn.Parameter(base)
        return weight, weight, base.t().narrow(0, 1, 2)

    weight, tied, view = transferred(libraries, make)
    view.zero_()
    assert weight is tied and weight.requires_grad
    assert weight.tolist() == [[0, 0, 0, 3], [4, 0, 0, 7], [8, 0, 0, 11]]


def test_attributes_of_tensors_are_kept(libraries):
    def make(m):
        both = m.ones(1), m.nn.Parameter(m.ones(1))
        for each in both:
            each.label = "cat"
        return both

    assert [each.label for each in transferred(libraries, make)] == ["cat", "cat"]


@pytest.mark.parametrize("reader", [flow, torch])
def test_one_storage_under_two_dtypes(reader):
    def make(m):
        floats = m.ones(2)
        return floats, m.empty(0, dtype=m.int32).set_(floats.untyped_storage())

    floats, bits = transferred((flow, reader), make)
    assert bits.tolist() == [0x3F800000] * 2 and bits.data_ptr() == floats.data_ptr()


def test_training_resumes_in_the_other_library(libraries):
    def train(m, model, optimizer):
        optimizer.zero_grad()
        (model(counting(m, 5, 3) * counting(m, 5, 3)) * counting(m, 5, 4)).sum().backward()
        optimizer.step()

    pairs = []
    for m in libraries:
        m.manual_seed(len(pairs))
        model = small_model(m)
        pairs.append((model, m.optim.Adam(model.parameters(), eps=0.1)))
    train(libraries[0], *pairs[0])
    states = transferred(libraries, lambda m: [each.state_dict() for each in pairs[0]])
    assert states[0]._metadata["1"]["version"] == 2
    for each, state in zip(pairs[1], states):
        each.load_state_dict(state)
    for m, pair in zip(libraries, pairs):
        train(m, *pair)
    first, second = (
        {name: flow.from_dlpack(value) for name, value in model.state_dict().items()} for model, _ in pairs
    )
    flow.testing.assert_close(first, second, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("writer", [flow, torch])
def test_a_whole_module_needs_trust(writer):
    model = small_model(writer).eval()
    with pytest.raises(flow.serialization.FormatError, match="Sequential.*weights_only=False"):
        transferred((writer, flow), lambda m: model)
    loaded = transferred((writer, flow), lambda m: model, weights_only=False)
    assert type(loaded) is flow.nn.Sequential
    flow.testing.assert_close(loaded(counting(flow, 2, 3)), flow.from_dlpack(model(counting(writer, 2, 3)).detach()))


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_saving_leaves_a_private_layout_alone(tmp_path, name):
    tensor, expected = privately_ordered(), counting(torch, 2, 3, 4, 5)
    flow.save({"a": tensor.select(1, 1), "b": tensor}, tmp_path / name)
    assert_undisturbed(tensor)
    loaded = flow.load(tmp_path / name)
    assert not loaded["b"]._storage.shared
    assert_matches(loaded, {"a": expected.select(1, 1), "b": expected})
    assert flow.load(tmp_path / name, map_location="meta")["b"].is_meta


def test_map_location(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
    torch.save(torch.ones(2), path := tmp_path / "gpu.pt")
    for mapping in ("cpu", flow.device("cpu"), {"cuda:0": "cpu"}, lambda storage, location: storage):
        assert flow.load(path, mapping).tolist() == [1, 1]
    for mapping in (None, {"cuda:1": "cpu"}, lambda storage, location: None):
        with pytest.raises(RuntimeError, match="cuda:0.*map_location='cpu'"):
            flow.load(path, mapping)


@pytest.mark.parametrize("zip64_limit", [zipfile.ZIP64_LIMIT, 100])
def test_pytorch_can_map_the_records(tmp_path, monkeypatch, zip64_limit):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", zip64_limit)
    flow.save([counting(flow, size) for size in (3, 100, 7)], path := tmp_path / "a.pt")
    assert (b"PK\x06\x06" in path.read_bytes()) == (zip64_limit == 100)
    mapped = torch.load(path, mmap=True)
    assert [each.data_ptr() % 64 for each in mapped] == [0, 0, 0]
    assert_matches(flow.load(path), mapped)


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
class TestReplacing:
    def test_permissions_and_links_stay(self, tmp_path, name):
        path, link, plain = tmp_path / name, tmp_path / f"link_{name}", tmp_path / "plain"
        flow.save({"a": flow.zeros(1)}, path)
        plain.touch()
        assert path.stat().st_mode == plain.stat().st_mode
        path.chmod(0o640)
        link.symlink_to(path)
        flow.save({"a": flow.ones(1)}, link)
        assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o640
        assert flow.load(path)["a"].item() == 1 and len(list(tmp_path.iterdir())) == 3

    @pytest.mark.parametrize("killed", [False, True])
    def test_a_save_that_cannot_finish_leaves_the_old_file(self, tmp_path, name, killed):
        """Passing the limit on a file's size fails the write as a full disk does, or kills the process midway."""
        flow.save({"a": flow.ones(1)}, path := tmp_path / name)
        child = run_program(f"""
            import resource, signal
            state, save = {{"a": flow.empty(10**6)}}, flow.save
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL if {killed} else signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
            save(state, {str(path)!r})
        """)
        assert flow.load(path)["a"].tolist() == [1]
        if killed:
            assert child.returncode < 0
        else:
            assert child.stderr.splitlines()[-1].startswith("OSError") and list(tmp_path.iterdir()) == [path]

    def test_a_pipe_is_written_to(self, tmp_path, name):
        os.mkfifo(pipe := tmp_path / name)
        received = tmp_path / f"received_{name}"
        reader = threading.Thread(target=lambda: received.write_bytes(pipe.read_bytes()), daemon=True)
        reader.start()
        flow.save({"a": flow.ones(1)}, pipe)
        reader.join(10)
        assert pipe.is_fifo() and flow.load(received)["a"].item() == 1

    def test_a_missing_folder_is_named(self, tmp_path, name):
        with pytest.raises(RuntimeError, match="absent does not exist"):
            flow.save({}, tmp_path / "absent" / name)
