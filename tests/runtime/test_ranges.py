import pytest

import braidflow as flow
from braidflow.runtime import host, ranges
from tests.runtime.support import LARGE


def test_each_instruction_has_a_range_on_the_thread_that_ran_it():
    x, small = flow.ones(LARGE), flow.ones(2)
    with ranges.recording() as recorded:
        ranges.range_push("mine")
        small.sqrt()
        ranges.range_pop()
        y = x * x
        host.submit("send", int, read=[y._storage])
    x + x
    flow.synchronize()
    recorded = [each for each in recorded if each.kind in (ranges.Kind.USER, ranges.Kind.RUN)]
    inline, mine, product, send = recorded
    assert [each.name for each in recorded] == ["sqrt", "mine", "mul", "send"]
    assert (inline.thread, product.thread, send.thread) == (mine.thread, "flow-worker", "flow-host")
    assert mine.start_nanoseconds <= inline.start_nanoseconds <= inline.end_nanoseconds <= mine.end_nanoseconds
    assert product.end_nanoseconds <= send.start_nanoseconds
    with ranges.recording() as later:
        pass
    assert later == []


def test_pop_without_push():
    with pytest.raises(RuntimeError, match="no open range"):
        ranges.range_pop()
