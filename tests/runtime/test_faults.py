"""Errors that only the data reveal."""

import sys

import pytest

import braidflow as flow
from tests.runtime.support import held_back


@pytest.fixture(autouse=True)
def no_error_is_left_unseen():
    yield
    flow.synchronize()


def failing(table):
    return table.index_select(0, flow.tensor([0, 7]))


def test_the_error_names_the_submitting_line_and_spares_unrelated_results():
    table, index = flow.ones(3, 2), flow.tensor([0, 7])
    with held_back(table):
        bad, line = table.index_select(0, index), sys._getframe().f_lineno
        derived, unrelated = (bad * 2).sum(), (table * 2).sum()
    assert unrelated.item() == 12
    for each in (derived, bad, derived, bad + 1):
        with pytest.raises(IndexError, match=rf"7.*test_faults.py', line {line}\)"):
            each.tolist()


def test_synchronize_raises_each_unseen_error_once():
    failing(flow.ones(3))
    with pytest.raises(IndexError):
        flow.synchronize()
    flow.synchronize()


def test_an_in_place_destination_keeps_its_values():
    weight = flow.ones(2)
    weight -= failing(flow.ones(3))
    weight *= 5
    with pytest.raises(IndexError):
        weight.tolist()
    assert weight.tolist() == [1, 1]
    assert weight.add_(1).tolist() == [2, 2]


def test_overwriting_a_failed_result_makes_it_good():
    bad = failing(flow.ones(3))
    with pytest.raises(IndexError):
        bad.tolist()
    assert bad.fill_(3).tolist() == [3, 3]
