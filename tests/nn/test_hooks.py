import contextlib
import copy

import pytest

import braidflow as flow
from tests.nn.pairs import assert_same_error, assert_same_story


def product(library):
    class Product(library.nn.Module):
        def forward(self, left, right=2.0, label=None):
            return left * right if label is None else (left * right, label, left * 3)

    return Product()


def test_forward_hooks_run_in_order_and_replace_values():
    def story(library):
        module, x, every = product(library), library.ones(2), library.nn.modules.module
        with (
            module.register_forward_pre_hook(lambda module, args: args[0] + 1),
            module.register_forward_pre_hook(lambda module, args: (args[0] * 3,), prepend=True),
            module.register_forward_pre_hook(lambda module, args, kwargs: (args, {"right": 5.0}), with_kwargs=True),
            module.register_forward_hook(lambda module, args, output: output - args[0]),
            module.register_forward_hook(
                lambda m, args, kwargs, out: out * kwargs["right"], with_kwargs=True, prepend=True
            ),
            every.register_module_forward_pre_hook(lambda module, args: args[0] - 7),
            every.register_module_forward_hook(lambda module, args, output: output + 11),
        ):
            hooked, copied, other = module(x), copy.deepcopy(module), product(library)(x)
        return hooked, other, copied(x), module(x)

    assert_same_story(story)


def test_a_hook_can_remove_itself():
    module = product(flow)
    handle = module.register_forward_hook(lambda module, args, output: handle.remove() or -output)
    assert (module(1.0), module(1.0)) == (-2.0, 2.0)


@pytest.mark.parametrize("failing", ["forward", "pre-hook", "hook"])
def test_always_call_hooks_run_once_after_an_error(failing):
    def story(library):
        module, log = product(library), []
        module.register_forward_pre_hook(lambda *arguments: 1 / 0 if failing == "pre-hook" else None)
        module.register_forward_hook(lambda module, args, output: log.append(("first", output)), always_call=True)
        module.register_forward_hook(lambda *arguments: 1 / 0)
        module.register_forward_hook(lambda *arguments: log.append("skipped"))
        module.register_forward_hook(lambda module, args, output: log.append(("last", output)), always_call=True)
        with pytest.raises((ZeroDivisionError, TypeError)):
            module(None if failing == "forward" else 1.0)
        return log

    assert_same_story(story)


@pytest.mark.parametrize("label", [None, "several outputs"])
def test_backward_hooks_see_and_replace_gradients(label):
    def story(library):
        module, log, x = product(library), [], library.tensor([1.0, 2.0], requires_grad=True)
        module.register_full_backward_pre_hook(lambda module, grads: (grads[0] * 10, *grads[1:]))
        module.register_full_backward_hook(lambda module, inputs, outputs: log.append((inputs, outputs)))
        module.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] + 1, None), prepend=True)
        with library.nn.modules.module.register_module_full_backward_hook(lambda module, *grads: log.append(grads)):
            output = module(x, library.tensor([3.0, 4.0]), label=label)
            (output[0] if label else output).sum().backward()
        with library.no_grad():
            return log, x.grad, output, module(x)

    assert_same_story(story)


@pytest.mark.filterwarnings("ignore:Full backward hook is firing", "ignore:Using a non-full")
def test_backward_hooks_run_when_only_parameters_need_gradients():
    def story(library):
        full, old, log = library.nn.Linear(2, 1), library.nn.Tanh(), []
        full.register_full_backward_hook(lambda module, *grads: log.append(grads))
        old.register_backward_hook(lambda module, *grads: log.append(grads))
        (full(library.ones(3, 2)).sum() + old(library.ones(2, requires_grad=True)).sum()).backward()
        return log, full.bias.grad

    assert_same_story(story)


def test_double_backward_passes_through_a_hooked_module():
    def story(library):
        module, x = product(library), library.tensor([1.0, 2.0], requires_grad=True)
        module.register_full_backward_hook(lambda *arguments: None)
        (first,) = library.autograd.grad(module(x, x * x).sum(), x, create_graph=True)
        return first, library.autograd.grad(first.sum(), x)

    assert_same_story(story)


@pytest.mark.parametrize(
    "register",
    [
        lambda module: module.register_forward_pre_hook(lambda module, args, kwargs: args, with_kwargs=True),
        lambda module: module.register_full_backward_hook(lambda module, inputs, outputs: inputs * 2),
        lambda module: module.register_full_backward_pre_hook(lambda module, outputs: outputs * 2),
    ],
)
def test_a_wrong_result_raises_as_in_pytorch(register):
    def action(library):
        module = product(library)
        register(module)
        module(library.ones(1, requires_grad=True)).backward()

    assert_same_error(action)


def test_registration_hooks_see_every_new_member():
    def story(library):
        log = []
        with contextlib.ExitStack() as stack:
            for kind in ("parameter", "buffer", "module"):
                register = getattr(library.nn.modules.module, f"register_module_{kind}_registration_hook")
                stack.enter_context(register(lambda module, name, value, kind=kind: log.append((kind, name))))
            library.nn.Sequential(library.nn.BatchNorm1d(1))
        return log

    assert_same_story(story)
