"""Checks what each Op record claims against its kernel, on the calls that the sample table's rows lead to."""

import collections
import contextlib
import functools
from typing import NamedTuple

import numpy as np
import pytest

import braidflow as flow
from braidflow.core.meta import number_meta
from braidflow.core.op import REGISTRY, Op
from braidflow.tensor import dispatch, execution
from tests.ops.test_table import ROWS, build, flat
from tests.support import TOLERANCES, dtype_name, to_array

MOST_CALLS = 6
MOST_ELEMENTS = 20_000


class Call(NamedTuple):
    row: str
    op: Op
    inputs: tuple
    attributes: tuple

    def run(self, replacements=None):
        inputs = [(replacements or {}).get(position, each) for position, each in enumerate(self.inputs)]
        return flat(execution.execute(self.op, copies(inputs), self.attributes))

    def metas(self):
        return [each._layout.meta if isinstance(each, flow.Tensor) else number_meta(each) for each in self.inputs]

    def __str__(self):
        return f"{self.op.name} in the row {self.row}, on {self.metas()} with {self.attributes}"


def copies(inputs):
    return tuple(each.detach().clone() if isinstance(each, flow.Tensor) else each for each in inputs)


def is_usable(op, inputs):
    """A view's attributes hold for its input's strides and storage, which a copy must then share."""
    tensors = [each for each in inputs if isinstance(each, flow.Tensor)]
    if op.geometry and not (tensors[0].is_contiguous() and tensors[0]._storage.nbytes == tensors[0].nbytes):
        return False
    return all(0 < each.numel() <= MOST_ELEMENTS for each in tensors)


@functools.cache
def calls_by_op():
    """Calls of every op, forward and backward, as varied in their attributes as the table allows."""
    found = collections.defaultdict(dict)
    busy = False

    def run_and_note(op, inputs, attributes=()):
        nonlocal busy
        if busy or any(getattr(each, "is_meta", False) for each in inputs) or not is_usable(op, inputs):
            return execution.execute(op, inputs, attributes)
        key = (attributes, *((getattr(each, "ndim", None), getattr(each, "dtype", type(each))) for each in inputs))
        busy = True
        kept = None if key in found[op.name] else copies(inputs)
        busy = False
        result = execution.execute(op, inputs, attributes)
        if kept is not None:
            noted.setdefault((op.name, key), Call(name, op, kept, attributes))
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "execute", run_and_note)
        for name, row in ROWS.items():  # noqa: B007
            noted = {}
            # Rows with bad arguments raise, and their calls are left out.
            with contextlib.suppress(RuntimeError, IndexError, ValueError, TypeError):
                inputs = build(flow, row, row.dtypes[0], "plain", requires_grad=row.order > 0)
                outputs = [each for each in flat(row.function(flow, *inputs)) if each.requires_grad]
                if outputs:
                    flow.autograd.backward(outputs, [random_like(each, np.random.default_rng(0)) for each in outputs])
                flow.synchronize()
                for (op_name, key), call in noted.items():
                    found[op_name][key] = call
    while not is_settled():
        pass
    return {name: list(calls.values())[:: -(-len(calls) // MOST_CALLS) or 1] for name, calls in found.items()}


def is_settled():
    with contextlib.suppress(RuntimeError, IndexError, ValueError):
        flow.synchronize()
        return True
    return False


def random_like(tensor, random):
    return flow.tensor(np.asarray(random.uniform(-1, 1, tuple(tensor.shape)))).to(tensor.dtype)


def assert_close(actual, expected, call, what):
    """`actual` holds arrays, and `expected` the kernel's tensors."""
    assert len(actual) == len(expected), f"{what}: {call}"
    names = [dtype_name(each) for each in (*call.inputs, *expected) if isinstance(each, flow.Tensor)]
    relative, absolute = max(TOLERANCES.get(name, (0, 0)) for name in names)
    for array, tensor in zip(actual, expected):
        wanted = to_array(tensor)
        with np.errstate(all="ignore"):
            array = np.broadcast_to(array, wanted.shape).astype(wanted.dtype)
        if tensor.is_floating_point():
            # Sums in another order differ in proportion to their terms, not to each result.
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
            np.testing.assert_allclose(array, wanted, relative, absolute * scale, err_msg=f"{what}: {call}")
        else:
            np.testing.assert_array_equal(array, wanted, err_msg=f"{what}: {call}")


def check_reference(call):
    expected = call.run()
    layouts = [each._layout for each in expected]
    results = execution.run_reference(call.op, copies(call.inputs), call.attributes, layouts)
    assert_close([to_array(each) for each in flat(results)], expected, call, "the reference")


def check_decomposition(call):
    results, expected = flat(call.op.decomposition(*copies(call.inputs), *call.attributes)), call.run()
    assert [each._layout.meta for each in results] == [each._layout.meta for each in expected], str(call)
    assert_close([to_array(each) for each in results], expected, call, "the decomposition")


def check_labels(call):
    equation = call.op.labels(*call.metas(), *call.attributes)
    input_terms, output_terms = (side.split(",") for side in equation.split("->"))
    present = [(position, meta) for position, meta in enumerate(call.metas()) if meta is not None]
    whole = call.run()
    assert [len(term) for term in input_terms] == [meta.ndim for _, meta in present], f"{equation}: {call}"
    assert [len(term) for term in output_terms] == [each.ndim for each in whole], f"{equation}: {call}"
    for label in sorted(set("".join(input_terms)) - {"_"}):
        cut = {position: term.index(label) for (position, _), term in zip(present, input_terms) if label in term}
        sizes = {call.inputs[position].shape[dim] for position, dim in cut.items()}
        assert len(sizes) == 1, f"{label} in {equation} has several sizes: {call}"
        size = sizes.pop()
        if size == 1:
            continue
        pieces = [
            call.run({position: call.inputs[position].narrow(dim, *span) for position, dim in cut.items()})
            for span in [(0, size // 2), (size // 2, size - size // 2)]
        ]
        joined = [
            np.concatenate([to_array(first), to_array(second)], term.index(label))
            if label in term
            else to_array(first) + to_array(second)
            for term, first, second in zip(output_terms, *pieces)
        ]
        assert_close(joined, whole, call, f"cut along {label} in {equation}")


def check_linear(call):
    random, names = np.random.default_rng(0), list(call.op.inputs)
    names += names[-1:] * (len(call.inputs) - len(names))
    for group in call.op.linear:
        assert set(group) <= set(names), str(call)
        members = {at: each for at, each in enumerate(call.inputs) if names[at] in group and each is not None}
        if not all(isinstance(each, float) or flow.is_tensor(each) and each.is_floating_point() for each in members.values()):
            continue
        others = {at: random_like(each, random) if flow.is_tensor(each) else 0.75 for at, each in members.items()}
        mixed = call.run({at: others[at] * 2 + each for at, each in members.items()})
        if all(each.is_floating_point() and each.isfinite().all() for each in mixed):
            expected = [2 * to_array(one) + to_array(other) for one, other in zip(call.run(others), call.run())]
            assert_close(expected, mixed, call, f"linear in {group}")


CHECKS = {
    "reference": check_reference,
    "decomposition": check_decomposition,
    "labels": check_labels,
    "linear": check_linear,
}


@pytest.mark.parametrize("field", CHECKS)
def test_records(field):
    checked, failures = 0, {}
    for name, calls in calls_by_op().items():
        for call in calls if getattr(REGISTRY[name], field) else ():
            checked += 1
            try:
                CHECKS[field](call)
            except Exception as error:
                failures.setdefault(name, f"{name} ({call.row}): {error!r:.400}")
    assert checked
    assert not failures, "\n".join(failures.values())
