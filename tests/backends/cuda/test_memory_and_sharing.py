"""What only the real driver answers: properties, the pool's figures, and memory shared with PyTorch and CuPy."""

import gc

import pytest
import torch

import braidflow as flow

pytestmark = pytest.mark.gpu
DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128".split()


def test_properties_agree_with_pytorch():
    ours, theirs = flow.cuda.get_device_properties(0), torch.cuda.get_device_properties(0)
    assert ours._asdict() == {name: getattr(theirs, name) for name in ours._fields}
    assert flow.cuda.device_count() == torch.cuda.device_count() and flow.version.cuda.startswith("13.")
    free, total = flow.cuda.mem_get_info()
    assert 0 < free <= total == torch.cuda.mem_get_info()[1]
    assert flow.cuda.is_bf16_supported() == torch.cuda.is_bf16_supported(including_emulation=False)


def test_memory_figures():
    gc.collect()
    flow.cuda.empty_cache()
    flow.cuda.reset_peak_memory_stats()
    before, size = flow.cuda.memory_allocated(), 1 << 30
    x = flow.empty(size, dtype=flow.uint8, device="cuda")
    assert flow.cuda.memory_allocated() == before + size <= (reserved := flow.cuda.memory_reserved())
    del x
    flow.cuda.empty_cache()
    assert flow.cuda.memory_allocated() == before and flow.cuda.max_memory_allocated() == before + size
    assert flow.cuda.memory_reserved() < reserved == flow.cuda.max_memory_reserved()


def test_queries_follow_the_queue():
    event = flow.cuda.current_stream().record_event()
    flow.cuda.synchronize()
    assert event.query()


def test_pytorch_sees_our_memory_as_pinned():
    assert torch.from_numpy(flow.ones(4).pin_memory().numpy()).is_pinned()


@pytest.mark.parametrize("name", DTYPES)
@pytest.mark.parametrize("as_capsule", [False, True])
def test_dlpack_shares_memory_both_ways(name, as_capsule):
    ours = flow.arange(12).view(3, 4).to(getattr(flow, name)).cuda()[1:, ::2].t()
    theirs = torch.from_dlpack(flow.to_dlpack(ours) if as_capsule else ours)
    assert (theirs.data_ptr(), theirs.stride(), theirs.dtype) == (ours.data_ptr(), ours.stride(), getattr(torch, name))
    assert theirs.tolist() == ours.tolist()
    theirs.zero_()
    back = flow.from_dlpack(torch.to_dlpack(theirs) if as_capsule else theirs)
    assert (back.data_ptr(), back.stride(), back.dtype) == (ours.data_ptr(), ours.stride(), ours.dtype)
    assert back.tolist() == ours.tolist() == [[0, 0], [0, 0]]


def test_dlpack_orders_the_two_streams_and_keeps_memory_alive():
    ours = flow.zeros(1 << 26, device="cuda")
    for _ in range(50):
        ours += 1
    with torch.cuda.stream(torch.cuda.Stream()):
        theirs = torch.from_dlpack(ours)
        del ours
        for _ in range(50):
            theirs += 1
        back = flow.from_dlpack(theirs)
    del theirs
    flow.zeros(1 << 26, device="cuda")
    assert back.min().item() == back.max().item() == 100


def test_a_private_layout_is_exported_in_logical_order():
    ours = flow.nn.Conv2d(8, 8, 3).cuda()(flow.randn(2, 8, 5, 5, device="cuda")).detach()
    expected = ours.tolist()
    assert torch.from_dlpack(ours).tolist() == expected


def test_cupy_arrays():
    import cupy

    ours = flow.arange(6.0).cuda().view(2, 3).t()
    theirs = cupy.asarray(ours)
    assert theirs.data.ptr == ours.data_ptr() == flow.as_tensor(theirs).data_ptr() and theirs.tolist() == ours.tolist()
    assert flow.tensor(theirs).data_ptr() != ours.data_ptr()
    assert flow.from_dlpack(cupy.from_dlpack(ours[:0])).shape == (0, 2)
    with pytest.raises(ValueError, match="negative strides"):
        flow.from_dlpack(theirs[::-1])
