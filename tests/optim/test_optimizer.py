"""What every optimizer inherits, and training that goes on after an error."""

import copy
import io
import pickle

import pytest
import torch

import braidflow as flow
from braidflow.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook, required
from tests.support import assert_matches, run_program


def parameter(library=flow):
    result = library.tensor([1.0, -2.0], requires_grad=True)
    result.grad = library.tensor([0.5, 3.0])
    return result


def sign_descent(library):
    class SignDescent(library.optim.Optimizer):
        def __init__(self, params, lr=0.1):
            super().__init__(params, {"lr": lr})

        @library.no_grad()
        def step(self, closure=None):
            for group in self.param_groups:
                for each in group["params"]:
                    state = self.state[each]
                    state["step"] = state.get("step", 0) + 1
                    state.setdefault("trail", [library.zeros_like(each)])[0].mul_(0.5).add_(each.grad)
                    each.add_(state["trail"][0].sign(), alpha=-group["lr"] / state["step"])

    return SignDescent


def test_a_users_optimizer():
    results = []
    for library in (flow, torch):
        weight = parameter(library)
        first, second = sign_descent(library)([weight], lr=0.3), sign_descent(library)([weight])
        first.step()
        second.load_state_dict(first.state_dict())
        second.step()
        results.append((weight, second.state_dict()))
    assert_matches(*results)


def test_groups_and_names():
    results = []
    for library in (flow, torch):
        optimizer = library.optim.SGD(iter([("a", parameter(library)), ("b", parameter(library))]), momentum=0.5)
        optimizer.add_param_group({"params": [("c", parameter(library))], "lr": 0.5, "note": "new"})
        optimizer.step()
        saved = optimizer.state_dict()
        del saved["param_groups"][1]["param_names"]
        optimizer.load_state_dict(saved)
        state = optimizer.state_dict()
        results.append((state["state"], [sorted(group.items()) for group in state["param_groups"]]))
    assert_matches(*results)


@pytest.mark.parametrize(
    ("error", "params"),
    [
        (TypeError, lambda weight: weight),
        (ValueError, lambda weight: []),
        (TypeError, lambda weight: [1.0]),
        (ValueError, lambda weight: [weight * 2]),
        (TypeError, lambda weight: [{"params": {weight}}]),
        (TypeError, lambda weight: [{"params": weight}, weight]),
        (ValueError, lambda weight: [{"params": weight}, {"params": [weight]}]),
        (ValueError, lambda weight: [("a", weight), weight.detach()]),
        (ValueError, lambda weight: [{"params": [("a", weight)]}, {"params": weight.detach()}]),
    ],
)
def test_bad_parameters(error, params):
    for library in (flow, torch):
        with pytest.raises(error):
            library.optim.SGD(params(parameter(library)))


def test_a_required_option():
    assert sign_descent(flow)([{"params": [parameter()], "lr": 2}], lr=required).param_groups[0]["lr"] == 2
    with pytest.raises(ValueError, match="'lr'"):
        sign_descent(flow)([parameter()], lr=required)


def test_a_state_dict_of_other_groups_changes_nothing():
    optimizer = flow.optim.SGD([parameter()], lr=0.5)
    with pytest.raises(ValueError, match=r"\[2\].*\[1\]"):
        optimizer.load_state_dict(flow.optim.SGD([parameter(), parameter()]).state_dict())
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_loaded_state_is_a_copy_of_the_parameters_dtype():
    source, wide = flow.optim.Adam([parameter()]), flow.ones(2, dtype=flow.float64)
    source.step()
    for weight in (wide, parameter()):
        target = flow.optim.Adam([weight])
        target.load_state_dict(source.state_dict())
        before = target.state[weight]["exp_avg"].tolist()
        source.step()
        assert target.state[weight]["exp_avg"].tolist() == before
        assert (target.state[weight]["exp_avg"].dtype, target.state[weight]["step"].dtype) == (
            weight.dtype,
            flow.float32,
        )


def test_zero_grad():
    weight = parameter()
    gradient, optimizer = weight.grad, flow.optim.SGD([weight, flow.ones(1)])
    optimizer.zero_grad(set_to_none=False)
    assert weight.grad is gradient and gradient.tolist() == [0, 0]
    optimizer.zero_grad()
    assert weight.grad is None


def test_a_closure_runs_with_gradients_on():
    weight = flow.tensor([3.0], requires_grad=True)

    def closure():
        loss = (weight * weight).sum()
        loss.backward()
        return loss

    with flow.no_grad():
        loss = flow.optim.SGD([weight], lr=0.25).step(closure)
    assert (loss.item(), weight.item()) == (9, 1.5)


def test_step_hooks_run_once_and_in_order():
    class Wrapped(flow.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    optimizer, calls = Wrapped([parameter()]), []

    def note(name):
        return lambda *arguments: calls.append(name)

    with (
        optimizer.register_step_post_hook(note("after")),
        optimizer.register_step_pre_hook(note("before")),
        optimizer.register_step_pre_hook(lambda _, args, kwargs: (args, {"closure": note("closure")})),
        register_optimizer_step_pre_hook(note("first")),
        register_optimizer_step_post_hook(note("last")),
    ):
        optimizer.step()
    optimizer.step()
    assert calls == ["first", "before", "closure", "after", "last"]


def test_state_dict_hooks():
    results = []
    for library in (flow, torch):
        optimizer = library.optim.SGD([parameter(library)])
        optimizer.register_state_dict_pre_hook(lambda optimizer: optimizer.state.update(log=["saving"]))
        optimizer.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
        optimizer.register_state_dict_post_hook(lambda _, saved: saved.update(version=2), prepend=True)
        optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
        optimizer.register_load_state_dict_post_hook(lambda optimizer: optimizer.state["log"].append("loaded"))
        saved = optimizer.state_dict()
        optimizer.load_state_dict(saved)
        results.append((saved["wrapped"]["version"], dict(optimizer.state)))
    assert results[0] == results[1] == (2, {"log": ["saving", "loaded"]})


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_goes_on_by_itself(duplicate):
    original = flow.optim.NAdam([parameter()], lr=0.1)
    original.step()
    copied, weights = duplicate(original), []
    for optimizer in (original, copied):
        (weight,) = optimizer.param_groups[0]["params"]
        weight.grad = flow.ones(2)
        optimizer.step()
        weights.append((weight.tolist(), optimizer.state[weight]["step"].item()))
    assert weights[0] == weights[1] and weights[0][1] == 2


@pytest.mark.parametrize(("saver", "loader"), [(flow, torch), (torch, flow)])
def test_checkpoint_files_go_both_ways(saver, loader):
    optimizers = {library: library.optim.AdamW([parameter(library)]) for library in (flow, torch)}
    schedulers = {each: each.optim.lr_scheduler.MultiStepLR(optimizers[each], [1, 2]) for each in (flow, torch)}
    optimizers[saver].step()
    schedulers[saver].step()
    file = io.BytesIO()
    saver.save([optimizers[saver].state_dict(), schedulers[saver].state_dict()], file)
    for target, state in zip((optimizers, schedulers), loader.load(io.BytesIO(file.getvalue()))):
        target[loader].load_state_dict(state)
    for library in (flow, torch):
        optimizers[library].step()
        schedulers[library].step()
    assert_matches(optimizers[flow].state_dict(), optimizers[torch].state_dict())


@pytest.mark.parametrize("set_to_none", [True, False])
def test_training_goes_on_after_a_bad_label(set_to_none):
    for make in (lambda params: flow.optim.SGD(params, lr=0.1, momentum=0.9), flow.optim.AdamW):
        weight = flow.ones(2, 3, requires_grad=True)
        optimizer = make([weight])
        for label in (7, 0, 7, 0):
            before = weight.tolist()
            optimizer.zero_grad(set_to_none)
            loss = flow.nn.functional.cross_entropy(weight, flow.tensor([1, label]))
            loss.backward()
            optimizer.step()
            if label == 7:
                with pytest.raises(IndexError):
                    loss.item()
            assert (weight.tolist() == before) == (label == 7)


def test_a_step_does_not_wait_for_queued_work():
    result = run_program("""
        import threading
        from braidflow.runtime import host

        weight, release = flow.ones(4, requires_grad=True), threading.Event()
        weight.grad = flow.ones(4)
        optimizer = flow.optim.Adam([weight], lr=0.25, eps=0)
        host.submit("hold", release.wait, updated=[weight.grad._storage])
        optimizer.step()
        optimizer.step()
        print(optimizer.state[weight]["step"].item())
        release.set()
        print(round(weight.sum().item(), 4))
    """)
    assert result.stdout.split() == ["2.0", "2.0"], result.stderr
