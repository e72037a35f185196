"""Schedulers against PyTorch's."""

import copy
import inspect
import warnings

import pytest
import torch

import braidflow as flow

pytestmark = pytest.mark.filterwarnings("ignore:The epoch parameter", "ignore:Detected call of")


class Halving:
    def __init__(self, period):
        self.period = period

    def __call__(self, epoch):
        return 0.5 ** (epoch // self.period)


def sequence(module, optimizer):
    parts = [
        module.LinearLR(optimizer, 0.1, total_iters=4),
        module.CosineAnnealingLR(optimizer, 9),
        module.CosineAnnealingWarmRestarts(optimizer, 4),
        module.ExponentialLR(optimizer, 0.9),
    ]
    return module.SequentialLR(optimizer, parts, [4, 12, 22])


def chain(module, optimizer):
    return module.ChainedScheduler([module.ConstantLR(optimizer), module.CosineAnnealingLR(optimizer, 7, 0.01)])


def nested(module, optimizer):
    return module.SequentialLR(optimizer, [chain(module, optimizer), module.StepLR(optimizer, 3)], [10])


SIMPLE = [
    ("LambdaLR", {"lr_lambda": [lambda epoch: 1 / (epoch + 1), Halving(3)]}),
    ("MultiplicativeLR", {"lr_lambda": lambda epoch: 0.9 + epoch / 1000}),
    ("StepLR", {"step_size": 4, "gamma": 0.5}),
    ("MultiStepLR", {"milestones": [0, 9, 3, 9, 12]}),
    ("ConstantLR", {"total_iters": 14}),
    ("LinearLR", {"total_iters": 20}),
    ("LinearLR", {"start_factor": 1, "end_factor": 0}),
    ("ExponentialLR", {"gamma": 0.9}),
    ("PolynomialLR", {"total_iters": 20, "power": 2.5}),
    ("CosineAnnealingLR", {"T_max": 7, "eta_min": 0.01}),
    ("CosineAnnealingWarmRestarts", {"T_0": 3, "T_mult": 2, "eta_min": 0.01}),
    ("CosineAnnealingWarmRestarts", {"T_0": 5}),
    ("CyclicLR", {"base_lr": 0.01, "max_lr": [0.1, 1], "step_size_up": 3, "step_size_down": 5, "mode": "triangular2"}),
    ("CyclicLR", {"base_lr": 0.01, "max_lr": 1, "step_size_up": 4, "mode": "exp_range", "gamma": 0.9}),
    ("CyclicLR", {"base_lr": 0.01, "max_lr": 1, "step_size_up": 2, "scale_fn": Halving(2), "cycle_momentum": False}),
    ("OneCycleLR", {"max_lr": [1, 2], "total_steps": 30}),
    ("OneCycleLR", {"max_lr": 1, "epochs": 3, "steps_per_epoch": 11, "three_phase": True, "anneal_strategy": "linear"}),
]
CASES = [*SIMPLE, (sequence, {}), (chain, {}), (nested, {})]


def new_optimizer(library, name="SGD"):
    groups = [{"params": [library.ones(1, requires_grad=True)], "lr": lr} for lr in (0.1, 0.5)]
    optimizer = getattr(library.optim, name)(groups)
    optimizer.step()
    return optimizer


def make(library, kind, options, optimizer=None):
    module, optimizer = library.optim.lr_scheduler, optimizer or new_optimizer(library)
    return kind(module, optimizer) if callable(kind) else getattr(module, kind)(optimizer, **options)


def run(scheduler, arguments):
    """The groups' options and the reported rates, at the start and after each step."""

    def now():
        return copy.deepcopy([scheduler.optimizer.state_dict()["param_groups"], scheduler.get_last_lr()])

    history = [now()]
    for each in arguments:
        scheduler.step(*each)
        history.append(now())
    return history


def assert_close(ours, theirs):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        assert_close([ours[key] for key in theirs], list(theirs.values()))
    elif isinstance(theirs, list | tuple):
        for one, other in zip(ours, theirs, strict=True):
            assert_close(one, other)
    else:
        assert ours == (pytest.approx(theirs, rel=1e-10, abs=1e-15) if isinstance(theirs, float) else theirs)


@pytest.mark.parametrize("optimizer", ["SGD", "Adam"])
@pytest.mark.parametrize(("kind", "options"), CASES)
def test_follows_pytorch(kind, options, optimizer):
    ours, theirs = (make(library, kind, options, new_optimizer(library, optimizer)) for library in (flow, torch))
    assert_close(run(ours, [()] * 30), run(theirs, [()] * 30))
    assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize(("saver", "loader"), [(flow, torch), (torch, flow)])
@pytest.mark.parametrize(("kind", "options"), CASES)
def test_resumes_from_a_state_dict(kind, options, saver, loader):
    original, resumed = make(saver, kind, options), make(loader, kind, options)
    run(original, [()] * 11)
    resumed.load_state_dict(copy.deepcopy(original.state_dict()))
    resumed.optimizer.load_state_dict(original.optimizer.state_dict())
    assert_close(run(resumed, [()] * 15), run(original, [()] * 15))


@pytest.mark.parametrize(("kind", "options"), SIMPLE)
def test_resumes_from_last_epoch_and_jumps(kind, options):
    histories = []
    for library in (flow, torch):
        first = make(library, kind, options)
        run(first, [()] * 11)
        resumed = make(library, kind, options | {"last_epoch": 11}, first.optimizer)
        histories.append(run(resumed, [(), (), (), (2,), (), (25,), (), (7.5,), ()]))
    assert_close(*histories)


@pytest.mark.parametrize(
    "options",
    [
        {"patience": 1},
        {"patience": 0, "mode": "max", "cooldown": 2, "min_lr": [0.01, 0], "factor": 0.5, "threshold": 0.2},
        {"patience": 1, "threshold_mode": "abs", "threshold": 0.6, "eps": 0.005},
    ],
)
def test_plateau(options):
    metrics = [(metric,) for metric in (5, 4, 4, 4.5, 3.5, float("nan"), 6, 6.5, 3, 3, 3, 3, -1, -1, -1, 9, 9, 9, 9)]
    ours, theirs = (make(library, "ReduceLROnPlateau", options) for library in (flow, torch))
    assert_close(run(ours, metrics), run(theirs, metrics))
    assert_close(ours.state_dict(), theirs.state_dict())
    resumed = make(flow, "ReduceLROnPlateau", {}, ours.optimizer)
    resumed.load_state_dict(theirs.state_dict())
    assert_close(run(resumed, [(flow.tensor(8.0),)] * 6), run(theirs, [(8.0,)] * 6))


def test_a_combination_can_come_later_in_a_sequence():
    module, optimizer = flow.optim.lr_scheduler, new_optimizer(flow)
    parts = [module.ConstantLR(optimizer), chain(module, optimizer), sequence(module, optimizer)]
    history = run(module.SequentialLR(optimizer, parts, [3, 13]), [()] * 30)
    assert_close(history[3:13], run(make(torch, chain, {}), [()] * 9))
    assert_close(history[13:], run(make(torch, sequence, {}), [()] * 17))


def test_the_state_of_a_callable_object_is_restored():
    function = Halving(1)
    make(flow, "LambdaLR", {"lr_lambda": function}).load_state_dict(
        make(flow, "LambdaLR", {"lr_lambda": Halving(7)}).state_dict()
    )
    assert function.period == 7


def test_a_tensor_rate_changes_in_place():
    rate = flow.tensor(1.0)
    optimizer = flow.optim.SGD([flow.ones(1)], lr=rate)
    scheduler = flow.optim.lr_scheduler.LambdaLR(optimizer, Halving(1))
    for _ in range(2):
        optimizer.step()
        scheduler.step()
    assert optimizer.param_groups[0]["lr"] is rate
    assert (rate.item(), scheduler.base_lrs[0].item()) == (0.25, 1.0)


def test_a_users_scheduler_and_the_warning_about_order():
    class Warmup(flow.optim.lr_scheduler._LRScheduler):
        def get_lr(self):
            return [base * self._step_count for base in self.base_lrs]

    with pytest.warns(UserWarning, match="before optimizer.step"):
        Warmup(flow.optim.SGD([flow.ones(1)])).step()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert run(Warmup(new_optimizer(flow)), [()])[-1][1] == [0.2, 1.0]


@pytest.mark.parametrize("name", sorted({*dict(SIMPLE), "ReduceLROnPlateau", "SequentialLR", "ChainedScheduler"}))
def test_signature_is_pytorchs(name):
    ours, theirs = (inspect.signature(getattr(library.optim.lr_scheduler, name)) for library in (flow, torch))
    assert [(each.name, each.default) for each in ours.parameters.values()] == [
        (each.name, each.default) for each in theirs.parameters.values()
    ]


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (TypeError, lambda module, optimizer: module.StepLR([], 1)),
        (KeyError, lambda module, optimizer: module.StepLR(optimizer, 1, last_epoch=3)),
        (ValueError, lambda module, optimizer: module.LambdaLR(optimizer, [abs])),
        (TypeError, lambda module, optimizer: module.MultiplicativeLR(optimizer, 0.9)),
        (ValueError, lambda module, optimizer: module.ConstantLR(optimizer, 2)),
        (ValueError, lambda module, optimizer: module.LinearLR(optimizer, 0)),
        (ValueError, lambda module, optimizer: module.CosineAnnealingWarmRestarts(optimizer, 0)),
        (ValueError, lambda module, optimizer: module.CosineAnnealingWarmRestarts(optimizer, 2).step(-1)),
        (ValueError, lambda module, optimizer: module.CyclicLR(optimizer, 0.1, 1, mode="square")),
        (ValueError, lambda module, optimizer: module.OneCycleLR(optimizer, 1)),
        (ValueError, lambda module, optimizer: run(module.OneCycleLR(optimizer, 1, 10), [()] * 11)),
        (ValueError, lambda module, optimizer: module.ReduceLROnPlateau(optimizer, factor=1)),
        (ValueError, lambda module, optimizer: module.SequentialLR(optimizer, [module.StepLR(optimizer, 1)], [3])),
        (ValueError, lambda module, optimizer: module.ChainedScheduler([module.ReduceLROnPlateau(optimizer)])),
        (ValueError, lambda module, optimizer: module.ChainedScheduler([])),
    ],
)
def test_bad_arguments(error, call):
    for library in (flow, torch):
        with pytest.raises(error):
            call(library.optim.lr_scheduler, new_optimizer(library))
