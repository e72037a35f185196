"""Plans as bytes, and the fingerprints of graphs."""

import functools
import math

import numpy as np
import pytest

import braidflow as flow
from braidflow import nn
from braidflow.core import world
from braidflow.core.meta import Layout, TensorMeta
from braidflow.graph import encoding
from braidflow.graph.fingerprint import fingerprints
from braidflow.graph.ir import WINDOW, Computation, Node, Value
from braidflow.graph.plan import Plan
from braidflow.runtime import sites


def holding(attribute):
    value = Value(Layout(TensorMeta((2,), flow.float32)))
    return Computation([], [Node(WINDOW, (), (attribute,), (value,))], [value], {})


def through_bytes(attribute):
    return encoding.decode(encoding.encode(holding(attribute))).nodes[0].attributes[0]


ATTRIBUTES = [
    *(1, 1.0, True, "1", None, 0.0, -0.0, math.inf, math.nan, 2**70, (1, 1), (True, 1), (1.0, 1), b"\n", ...),
    *(slice(1, None), flow.Size([1, 1]), flow.bfloat16, flow.channels_last, flow.sbp.split(1), flow.sbp.partial_sum),
    *(np.float32(0.1), frozenset([3]), math.exp, functools.partial(round, ndigits=2)),
]


def test_attributes_come_back_exactly():
    assert repr(through_bytes(tuple(ATTRIBUTES))) == repr(tuple(ATTRIBUTES))
    assert len({fingerprints(holding(each))[-1] for each in ATTRIBUTES}) == len(ATTRIBUTES)


def test_placements_come_back_and_regular_ones_stay_small():
    with world.imagined(1024):
        meshes = [[5], [3, 1], [2, 0, 1], [[0, 1], [3, 2]], np.arange(1024).reshape(2, 256, 2)[1].T]
        places = tuple([flow.placement("cpu", each) for each in meshes])
        assert through_bytes(places) == places
        assert len(encoding.encode(holding((places[-1],) * 3))) < len(encoding.encode(holding(places[0]))) + 100


def test_a_fingerprint_ignores_addresses_and_the_order_of_sets():
    def scaling(factor):
        return lambda x: x * factor

    first, second = frozenset([0, 8]), frozenset([8, 0])
    assert list(first) != list(second)
    assert fingerprints(holding((first, object(), scaling(2)))) == fingerprints(holding((second, object(), scaling(2))))
    assert fingerprints(holding(scaling(2))) != fingerprints(holding(scaling(3)))
    with pytest.raises(encoding.Unsendable, match="window at .* has no name"):
        encoding.encode(holding(scaling(2)))


def test_a_decoded_plan_computes_the_same(monkeypatch):
    made = []
    monkeypatch.setattr("braidflow.graph.pipeline.Plan", lambda *arguments: made.append(Plan(*arguments)) or made[-1])

    def function(x, weight):
        y = nn.functional.conv2d(x, weight, padding=1).relu() * flow.tensor([[[2.0]], [[-1.0]]]).exp()
        return y[:, :, 1:].amax(2).softmax(-1), y.sum()

    inputs = flow.randn(2, 3, 4, 4), flow.randn(2, 3, 3, 3)
    expected = flow.compile(function, fullgraph=True)(*inputs)
    own = made[0].computation
    decoded = encoding.decode(encoded := encoding.encode(own))
    assert encoding.encode(decoded) == encoded
    assert [sites.resolve(each.site) for each in decoded.nodes] == [sites.resolve(each.site) for each in own.nodes]
    assert [each.tolist() for each in Plan("decoded", decoded).run(inputs)] == [each.tolist() for each in expected]
