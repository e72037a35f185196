"""The built-in optimizers against PyTorch's."""

import copy
import inspect

import numpy as np
import pytest
import torch

import braidflow as flow
from braidflow.ops.updates import FUSED_UPDATE
from braidflow.optim import fused
from braidflow.tensor import layouts
from tests.support import assert_matches, to_array

NAMES = ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam"]
CASES = [
    *((name, {}) for name in NAMES),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True, "maximize": True}),
    ("Adam", {"lr": 0.1, "betas": (0.3, 0.8), "amsgrad": True, "weight_decay": 0.1, "maximize": True, "eps": 0.01}),
    ("AdamW", {"lr": 0.1, "amsgrad": True, "weight_decay": 0.3}),
    ("RMSprop", {"momentum": 0.7, "centered": True, "alpha": 0.8, "weight_decay": 0.1, "eps": 0.01}),
    ("Adagrad", {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 0.5, "weight_decay": 0.1, "eps": 0.01}),
    ("Adadelta", {"rho": 0.7, "weight_decay": 0.1, "eps": 0.01}),
    ("Adamax", {"lr": 0.1, "betas": (0.7, 0.8), "weight_decay": 0.1, "eps": 0.01}),
    ("NAdam", {"lr": 0.1, "momentum_decay": 0.1, "weight_decay": 0.1, "decoupled_weight_decay": True, "eps": 0.01}),
    ("RAdam", {"lr": 0.1, "betas": (0.8, 0.9), "weight_decay": 0.1, "eps": 0.01}),
]
SHAPES = [(5, 7), (), (0, 3), (2, 3, 2, 2), (33,)]


def make(library, name, options, dtype="float32", shapes=SHAPES):
    random = np.random.default_rng(0)
    parameters = [library.tensor(random.normal(size=shape), dtype=getattr(library, dtype)) for shape in shapes]
    parameters = [parameter.requires_grad_() for parameter in parameters]
    groups = [{"params": parameters[:-1]}, {"params": parameters[-1:], "lr": 0.05}]
    return parameters, getattr(library.optim, name)(groups, **options)


def train(library, parameters, optimizer, steps):
    """The first parameter misses some steps, so its count falls behind the others'."""
    for step in steps:
        random = np.random.default_rng(step + 1)
        optimizer.zero_grad()
        for parameter in parameters[step % 4 == 0 :]:
            parameter.grad = library.tensor(random.normal(size=tuple(parameter.shape)), dtype=parameter.dtype)
        optimizer.step()


def converted(library, value):
    if isinstance(value, dict):
        return {key: converted(library, each) for key, each in value.items()}
    return library.tensor(to_array(value)) if isinstance(value, flow.Tensor | torch.Tensor) else copy.deepcopy(value)


@pytest.mark.parametrize(("name", "options"), CASES)
def test_follows_pytorch_and_resumes_from_its_state(name, options):
    (ours, our_optimizer), (theirs, their_optimizer) = make(flow, name, options), make(torch, name, options)
    train(flow, ours, our_optimizer, range(15))
    train(torch, theirs, their_optimizer, range(15))
    assert_matches(ours, theirs)
    our_state, their_state = our_optimizer.state_dict(), their_optimizer.state_dict()
    assert_matches(our_state, their_state)
    assert repr(our_optimizer) == repr(their_optimizer)

    # Each library goes on from the other's state, in an optimizer made with the default options.
    for library, parameters, state in ((flow, ours, their_state), (torch, theirs, our_state)):
        optimizer = getattr(library.optim, name)([{"params": parameters[:-1]}, {"params": parameters[-1:]}])
        optimizer.load_state_dict(converted(library, state))
        train(library, parameters, optimizer, range(15, 25))
    assert_matches(ours, theirs)


@pytest.mark.parametrize("name", NAMES)
def test_signature_is_pytorchs(name):
    ours, theirs = (inspect.signature(getattr(library.optim, name)).parameters.values() for library in (flow, torch))
    assert [(each.name, each.kind, each.default) for each in ours] == [
        (each.name, each.kind, each.default) for each in theirs
    ]


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float16"])
def test_dtypes_and_tensors_of_several_tasks(dtype):
    results = []
    for library in (flow, torch):
        parameters, optimizer = make(library, "AdamW", {"eps": 0.01}, dtype, [(3,), (70001,), (9,), (2,)])
        train(library, parameters, optimizer, range(3))
        results.append((parameters, optimizer.state_dict()))
    assert_matches(*results)


def test_strided_and_repeated_parameters_of_mixed_dtypes():
    results = []
    for library in (flow, torch):
        base = library.tensor(np.arange(24.0).reshape(4, 6))
        large = library.ones(70000, requires_grad=True)
        parameters = [base.narrow(1, 1, 2).requires_grad_(), library.ones(3, 5).t().requires_grad_(), large, large]
        with pytest.warns(UserWarning, match="duplicate"):
            optimizer = library.optim.SGD(parameters, lr=0.1, weight_decay=0.5)
        train(library, parameters, optimizer, range(3))
        results.append((base, parameters))
    assert_matches(*results)


def test_a_group_is_one_launch_and_changing_numbers_makes_no_new_plan(monkeypatch):
    parameters, optimizer = make(flow, "RAdam", {})
    train(flow, parameters, optimizer, [1])
    plans, launches, launch = set(FUSED_UPDATE.plans), [], fused.fused_update
    monkeypatch.setattr(fused, "fused_update", lambda *arguments: launches.append(launch(*arguments)))
    for step in range(8):
        optimizer.param_groups[0].update(lr=step, betas=(step / 10, 0.99))
        optimizer.step()
    assert len(launches) == 8 * 2
    assert set(FUSED_UPDATE.plans) == plans


def test_state_follows_a_parameter_into_a_private_layout():
    (ours, our_optimizer), (theirs, their_optimizer) = make(flow, "Adagrad", {}), make(torch, "Adagrad", {})
    layouts.rearrange(ours[3], (0, 2, 3, 1))
    train(flow, ours, our_optimizer, range(3))
    train(torch, theirs, their_optimizer, range(3))
    assert ours[3]._layout.private and our_optimizer.state[ours[3]]["sum"]._layout is ours[3]._layout
    assert_matches((ours, our_optimizer.state_dict()), (theirs, their_optimizer.state_dict()), strides=True)


def test_step_counts_can_be_changed_from_outside():
    results = []
    for library in (flow, torch):
        parameters, optimizer = make(library, "Adam", {"lr": library.tensor(0.1)})
        train(library, parameters, optimizer, range(2))
        optimizer.state[parameters[0]]["step"].add_(5)
        optimizer.state[parameters[1]]["step"] = library.tensor(40.0)
        del optimizer.state[parameters[3]]
        train(library, parameters, optimizer, range(2, 4))
        results.append((parameters, optimizer.state_dict()))
    assert_matches(*results)


def test_checkpoints_of_older_versions_load():
    parameters, optimizer = make(flow, "Adam", {})
    train(flow, parameters, optimizer, [1])
    saved = converted(flow, optimizer.state_dict())
    saved["state"][0]["step"] = 7
    del saved["param_groups"][0]["maximize"]
    optimizer.load_state_dict(saved)
    optimizer.step()
    assert_matches(optimizer.state[parameters[0]]["step"], torch.tensor(8.0))


def test_a_step_invalidates_a_graph_that_saved_the_parameter():
    parameter = flow.ones(2, requires_grad=True)
    loss = (parameter * parameter).sum()
    loss.backward(retain_graph=True)
    flow.optim.SGD([parameter]).step()
    with pytest.raises(RuntimeError, match="in.?place"):
        loss.backward()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {option: -1.0}) for name in NAMES for option in ("lr", "weight_decay")),
        ("SGD", {"momentum": -0.1}),
        ("SGD", {"nesterov": True}),
        ("SGD", {"nesterov": True, "momentum": 0.9, "dampening": 0.1}),
        ("Adam", {"betas": (1.0, 0.9)}),
        ("Adam", {"eps": float("nan")}),
        ("NAdam", {"momentum_decay": -1}),
        ("Adadelta", {"rho": 1.5}),
        ("Adagrad", {"initial_accumulator_value": -1}),
        ("RMSprop", {"alpha": -1}),
    ],
)
def test_bad_options(name, options):
    for library in (flow, torch):
        with pytest.raises(ValueError):
            make(library, name, options)


def test_differentiable_steps_are_refused():
    with pytest.raises(NotImplementedError, match="differentiable"):
        make(flow, "SGD", {"differentiable": True})


def test_an_expanded_parameter_is_refused():
    for library in (flow, torch):
        parameter = library.ones(1).expand(3)
        parameter.grad = library.ones(3)
        with pytest.raises(RuntimeError, match="clone"):
            library.optim.SGD([parameter]).step()


def test_state_of_another_shape_is_refused():
    parameters, optimizer = make(flow, "SGD", {"momentum": 0.9})
    optimizer.state[parameters[0]]["momentum_buffer"] = flow.zeros(3)
    with pytest.raises(RuntimeError, match="state with"):
        train(flow, parameters, optimizer, [1])
