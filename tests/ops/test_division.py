import pytest

import braidflow as flow
from tests.support import run_program


def test_integer_division_follows_python_and_is_exact():
    dividends, divisors = [-7, 7, 0, 2**53 + 1, -(2**62) - 1, 2**63 - 1], [1, -1, 2, -2, 3, 2**53 + 1]
    column, row = flow.tensor(dividends).unsqueeze(1), flow.tensor(divisors)
    assert (column // row).tolist() == [[x // y for y in divisors] for x in dividends]
    assert (column % row).tolist() == [[x % y for y in divisors] for x in dividends]
    assert (column // 1).flatten().tolist() == dividends


def test_true_division_of_integers_gives_float32():
    result = flow.tensor([7]) / 4
    assert (result.dtype, result.item()) == (flow.float32, 1.75)


def test_float_floor_division_uses_the_exact_remainder():
    assert (flow.tensor([1.0], dtype=flow.float64) // 0.1).item() == 1.0 // 0.1 == 9


def test_division_by_zero_leaves_the_destination_alone():
    values, divisors = flow.full((50_000,), 8), flow.full((50_000,), 2)
    divisors.select(0, -1).zero_()
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        values.floor_divide_(divisors).tolist()
    assert set(values.tolist()) == {8}


def test_a_divisor_that_wraps_to_zero_is_refused():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        flow.ones(3, dtype=flow.uint8) % 256


def test_the_lowest_integer_over_minus_one_does_not_trap():
    result = run_program("""
        for dtype, lowest in ((flow.int32, -2**31), (flow.int64, -2**63)):
            x = flow.full((19,), lowest, dtype=dtype)
            for y in (-1, flow.full_like(x, -1)):
                assert (x // y).tolist() == x.div(y, rounding_mode="trunc").tolist() == [lowest] * 19
                assert (x % y).tolist() == x.fmod(y).tolist() == [0] * 19
    """)
    assert result.returncode == 0, result.stderr
