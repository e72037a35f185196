import copy
import inspect
import pickle
import traceback

import pytest

import braidflow as flow
from braidflow import nn
from braidflow.runtime.sites import PACKAGE
from braidflow.utils.data import DataLoader
from tests.support import run_program


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Sequential(nn.Linear(3, 4)), nn.Linear(5, 6))

    def forward(self, x):
        return self.body(x)


def backward_after_a_change():
    y = flow.ones(3, requires_grad=True).exp()
    y.mul_(2).sum().backward()


def assign_a_bad_gradient():
    flow.ones(2, requires_grad=True).grad = flow.ones(3)


MISTAKES = {
    "operator": lambda: flow.ones(2) + flow.ones(3),
    "method": lambda: flow.ones(2).view(5),
    "function": lambda: flow.cat([flow.ones(2, 2), flow.ones(3)]),
    "functional": lambda: nn.functional.conv2d(flow.ones(1, 3, 4, 4), flow.ones(2, 2, 1, 1)),
    "factory": lambda: flow.ones((1024,) * 4),
    "constructor": lambda: flow.Tensor(-1),
    "subscript": lambda: flow.ones(2)[5],
    "late": lambda: print(flow.ones(2)[flow.tensor([5])]),
    "synchronize": lambda: (flow.ones(2)[flow.tensor([5])], flow.synchronize()),
    "property": assign_a_bad_gradient,
    "module": lambda: Network()(flow.ones(3)),
    "layer": lambda: nn.Linear(-1, 2),
    "init": lambda: nn.init.kaiming_normal_(flow.ones(3)),
    "state": lambda: Network().load_state_dict({}),
    "backward": backward_after_a_change,
    "grad": lambda: flow.autograd.grad(flow.ones(1), flow.ones(1)),
    "optimizer": lambda: flow.optim.AdamW(Network().parameters(), lr=-1),
    "scheduler": lambda: flow.optim.lr_scheduler.StepLR(None, 1),
    "loader": lambda: list(DataLoader([flow.ones(2), flow.ones(3)], batch_size=2)),
    "load": lambda: flow.load(__file__),
    "linalg": lambda: flow.linalg.inv(flow.ones(2, 3)),
    "odb": lambda: flow.odb.break_on("nothing"),
    "device": lambda: Network().to("cuda"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_at_most_two_frames_are_ours(name):
    with pytest.raises((RuntimeError, IndexError, ValueError, TypeError)) as caught:
        MISTAKES[name]()
    text = "".join(traceback.format_exception(caught.value))
    assert 1 <= text.count(f'File "{PACKAGE}') <= 2, text
    assert text.count(f'File "{__file__}"') >= 2


def test_the_users_frames_between_ours_stay():
    with pytest.raises(RuntimeError) as caught:
        nn.Sequential(Network())(flow.ones(3))
    frames = [(frame.filename == __file__, frame.name) for frame in traceback.extract_tb(caught.value.__traceback__)]
    assert [name for own, name in frames if own] == ["test_the_users_frames_between_ours_stay", "forward"]
    assert [own for own, _ in frames] == [True, True, False, False]


def test_one_setting_shows_them_all():
    source = "flow.nn.Sequential(flow.nn.Linear(3, 4))(flow.ones(5))"
    assert run_program(source).stderr.count(PACKAGE) == 2
    assert run_program(source, BRAIDFLOW_FULL_TRACEBACKS="1").stderr.count(PACKAGE) > 6


@pytest.mark.parametrize(
    "function", [flow.tanh, nn.functional.gelu, nn.functional.conv2d, flow.save, nn.Linear.forward]
)
def test_public_functions_still_act_as_functions(function):
    assert pickle.loads(pickle.dumps(function)) is copy.deepcopy(function) is function
    assert inspect.isfunction(function) and inspect.signature(function).parameters


def test_endless_recursion_is_an_error():
    class Endless(nn.Module):
        def forward(self, x):
            return self(x)

    with pytest.raises(RecursionError):
        Endless()(flow.ones(1))
