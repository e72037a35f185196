import ctypes

import pytest

import braidflow as flow
from tests.ops.exchange_support import assert_same_outcome, counting, privately_ordered
from tests.support import run_program

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def grown_with_a_view(m):
    tensor = counting(m, 4).clone()
    view = tensor.narrow(0, 1, 2)
    tensor.resize_(3, 100)
    before = tensor.view(-1).narrow(0, 0, 4).clone()
    tensor.fill_(9)
    return before, view, tensor.untyped_storage().nbytes()


def set_to_a_storage(m):
    source = counting(m, 10)
    window = m.empty(0).set_(source.untyped_storage(), 2, (2, 3), (1, 2))
    window.mul_(-1)
    return source, window, window.storage_offset(), m.empty(0).set_(source).is_set_to(source)


def written_through_its_storage(m):
    tensor = m.ones(3, dtype=m.int16)
    tensor.untyped_storage()[1] = 1
    tensor.storage()[2] = 7
    return (
        tensor,
        tensor.untyped_storage().tolist(),
        isinstance(tensor.storage(), m.ShortStorage),
        len(tensor.storage()),
    )


@pytest.mark.parametrize(
    "function",
    [
        grown_with_a_view,
        set_to_a_storage,
        written_through_its_storage,
        lambda m: counting(m, 2, 3).t().resize_(2, 2),
        lambda m: m.ones(2, requires_grad=True).resize_(3),
        lambda m: m.frombuffer(bytearray(4), dtype=m.uint8).resize_(5),
        lambda m: m.ones(2).resize_(-1),
        lambda m: m.ones(2, device="meta").resize_(3, 4).shape,
        lambda m: m.ones(2).set_(),
        lambda m: m.ones(2).set_(m.ones(2, dtype=m.int64)),
        lambda m: m.ones(2).set_(m.ones(4).untyped_storage(), -1, (2,), (1,)),
        lambda m: m.ones(2).set_(m.ones(4).untyped_storage(), 1, (2,), (-1,)),
        lambda m: m.empty_strided((2, 3), (1, 4)).fill_(1),
        lambda m: m.empty_strided((2, 3), (1,)),
        lambda m: m.empty_strided((4, 4), (2**62, 1)),
        lambda m: m.Tensor(),
        lambda m: m.Tensor([[1, 2]]),
        lambda m: m.Tensor(2, 3).zero_(),
        lambda m: m.Tensor(m.Size([2, 1])).zero_(),
        lambda m: m.Tensor(m.ones(2, dtype=m.int64)),
        lambda m: m.Tensor(2.5),
        lambda m: type(type("Image", (m.Tensor,), {})([1])).__name__,
        lambda m: m.LongTensor([1.5, 2]),
        lambda m: m.LongTensor(m.ones(2)),
        lambda m: m.BoolTensor(3).zero_(),
        lambda m: m.ByteTensor(m.UntypedStorage([1, 2])),
        lambda m: m.FloatTensor(m.FloatStorage([1, 2])),
        lambda m: [isinstance(m.ones(1), kind) for kind in (m.FloatTensor, m.LongTensor)],
        lambda m: m.ones(1, dtype=m.int8).type().split(".")[1],
        lambda m: [m.ones(1).type(kind) for kind in (m.IntTensor, m.float64, "torch.LongTensor", m.Tensor)],
        lambda m: m.ones(1).type("torch.Nothing"),
        lambda m: (m.ones(1, dtype=m.int32).new([1, 2]), m.ones(1).new(2, 3).zero_(), m.ones(1).new()),
    ],
)
def test_as_in_pytorch(function):
    assert_same_outcome(function)


def test_data_ptr_shows_finished_values_in_logical_order_and_stays():
    tensor = privately_ordered().add_(1)
    row = tensor.select(0, 1)
    address = tensor.data_ptr()
    assert list((ctypes.c_float * 120).from_address(address)) == list(range(1, 121))
    assert row.data_ptr() == address + 240 and row.untyped_storage() is tensor.untyped_storage()
    assert tensor._storage.pinned


def test_a_tensor_whose_storage_was_shrunk_raises():
    child = run_program("""
        for size in (0, 8):
            tensor = flow.ones(10**6)
            tensor.untyped_storage().resize_(size)
            for use in (tensor.tolist, tensor.clone, tensor.numpy, tensor.__dlpack__, tensor.__repr__):
                try:
                    use()
                except RuntimeError:
                    print("refused")
    """)
    assert child.stdout.split() == ["refused"] * 10, child.stderr


def test_a_forked_child_shares_memory_with_every_view():
    child = run_program("""
        import os
        alone, base, unshared = flow.ones(3), flow.ones(4), flow.ones(1)
        view = base.narrow(0, 2, 2)
        alone.share_memory_(), base.share_memory_()
        if os.fork() == 0:
            alone.add_(1), view.add_(2), unshared.add_(3)
            os._exit(0)
        os.wait()
        print(alone.tolist(), base.tolist(), unshared.tolist(), view.is_shared(), unshared.is_shared())
    """)
    assert child.stdout.strip() == "[2.0, 2.0, 2.0] [1.0, 1.0, 3.0, 3.0] [1.0] True False", child.stderr


@pytest.mark.parametrize("shared", [False, True])
def test_a_mapped_file_changes_only_if_shared(tmp_path, shared):
    path = tmp_path / "bytes"
    path.write_bytes(b"\x01\x02")
    assert flow.ByteTensor(flow.UntypedStorage.from_file(path, shared, 2)).add_(1).tolist() == [2, 3]
    assert path.read_bytes() == (b"\x02\x03" if shared else b"\x01\x02")
