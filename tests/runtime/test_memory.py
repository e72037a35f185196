import pytest

import braidflow as flow
from tests.runtime.support import LARGE, held_back, output_of
from tests.scenarios import without_collector


def test_counters():
    with without_collector():
        flow.memory.empty_cache()
        flow.memory.reset_peak()
        before, cached = flow.memory.allocated(), flow.memory.cached()
        x = flow.empty(100 << 20, dtype=flow.uint8)
        view = x.view(2, -1)
        del x
        assert flow.memory.allocated() == before + (100 << 20)
        del view
        assert (flow.memory.allocated(), flow.memory.peak()) == (before, before + (100 << 20))
        assert flow.memory.cached() >= 100 << 20
        flow.memory.empty_cache()
        flow.memory.reset_peak()
        assert (flow.memory.cached(), flow.memory.peak()) == (cached, before)


def test_an_absurd_size_is_an_error_at_the_call():
    with pytest.raises(flow.OutOfMemoryError, match=r"4 PiB.*shape=\(1048576, 1073741824\)"):
        flow.zeros(2**20, 2**30)
    assert issubclass(flow.OutOfMemoryError, RuntimeError)


def test_a_program_recovers_from_passing_the_limit():
    source = """
        kept = []
        try:
            while True:
                kept.append(flow.ones(1 << 20))
        except flow.OutOfMemoryError as error:
            print(len(kept), "BRAIDFLOW_MEMORY_LIMIT" in str(error), flow.memory.allocated() == flow.memory.limit())
        del kept[1:]
        print(kept[0].mean().item())
        # Far more than the limit passes through, in blocks that the freed ones do not fit.
        for size in range(1, 60):
            last = (flow.ones(size << 15) * 2).mean()
        print(last.item(), flow.ones(6 << 20).mean().item(), flow.memory.peak() <= 32 << 20)
    """
    assert output_of(source, BRAIDFLOW_MEMORY_LIMIT="32MiB") == ["8", "True", "True", "1.0", "2.0", "1.0", "True"]


@pytest.mark.parametrize("size", [4, LARGE])
def test_memory_freed_under_queued_work_is_safe_to_reuse(size):
    gate, x = flow.zeros(1), flow.ones(size)
    with held_back(gate):
        y = x + gate
        del x
        later = [flow.full((size,), 7.0) for _ in range(3)]
    assert [each.mean().item() for each in (y, *later)] == [1, 7, 7, 7]
