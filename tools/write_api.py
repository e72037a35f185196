"""Records the public names, signatures, commands and settings, and refuses to record a break of those released.

A line is a name and a description: a signature, `class` with a signature and bases, or a word such as `value`.
"""

import argparse
import ast
import functools
import importlib
import inspect
import sys
from pathlib import Path
from unittest import mock

import braidflow as flow
from braidflow import cli
from braidflow.core.settings import SETTINGS

RECORD = Path(__file__).parents[1] / "tests" / "api" / "released.txt"
MODULES = """
    accelerator amp autograd autograd.functional autograd.graph autograd.profiler
    backends.cudnn backends.mps comm compiler cpu cpu.amp cuda cuda.amp cuda.nvtx distributed distributed.checkpoint
    distributions distributions.constraints distributions.kl distributions.transforms distributions.utils env fft func
    hub jit library linalg lite lite.backend masked memory mock_torch models multiprocessing nn nn.attention
    nn.functional nn.graph nn.init nn.parallel nn.parameter nn.utils nn.utils.parametrizations nn.utils.parametrize
    nn.utils.rnn nn.utils.stateless odb onnx opencl opkit opkit.math optim optim.lr_scheduler optim.swa_utils planning
    profiler random sbp serialization signal.windows special storage testing utils.checkpoint utils.data utils.dlpack
    utils.tensorboard
""".split()
# These packages are back ends too, and the rest of their names is private.
SINGLES = "backends.cpu.get_cpu_capability", "backends.cuda.is_built", "backends.cuda.matmul"
_MACHINERY = "__init__", "__init_subclass__", "__annotate_func__", "__replace__"
_LITERALS = (bool, int, float, str, type(None), flow.dtype)


class _Source(str):
    __repr__ = str.__str__


def resolve(name):
    """An attribute comes before a module of its name, as it does for users."""
    owner, _, last = name.rpartition(".")
    return getattr(resolve(owner), last) if owner and hasattr(resolve(owner), last) else importlib.import_module(name)


def _is_literal(value):
    return all(map(_is_literal, value)) if type(value) is tuple else type(value) in _LITERALS


def signature_of(function):
    """Without annotations. A default that is no literal shows as `...`."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return "(*arguments, **keywords)"
    plain = [
        each.replace(
            annotation=each.empty,
            default=each.default if each.default is each.empty or _is_literal(each.default) else _Source("..."),
        )
        for each in parameters
    ]
    return str(inspect.Signature(plain))


def _is_ours(value):
    value = value.func if isinstance(value, functools.partial) else value
    return (getattr(value, "__module__", None) or "").startswith("braidflow")


def _exported(module):
    """Without an `__all__`, a package exports what it gathers, and a plain module what it defines."""
    if hasattr(module, "__all__"):
        return module.__all__
    found = {name: getattr(module, name) for name in dir(module) if name[0] != "_" and name != "TYPE_CHECKING"}
    return [
        name
        for name, value in found.items()
        if not inspect.ismodule(value)
        and (module is flow or _is_ours(value) or _is_literal(value))
        and (hasattr(module, "__path__") or name not in _imported(module))
    ]


@functools.cache
def _imported(module):
    imports = [node for node in ast.walk(ast.parse(inspect.getsource(module))) if isinstance(node, ast.ImportFrom)]
    return {alias.name for node in imports for alias in node.names if alias.asname is None}


def _members(kind, recorded):
    """Those that no recorded base gives it."""
    bases = [each for each in kind.__mro__[1:] if each in recorded]
    for name in dir(kind):
        owner = next((each for each in kind.__mro__ if name in vars(each)), object)
        is_public = name[0] != "_" or name.endswith("__") and inspect.isroutine(getattr(kind, name, None))
        if (
            is_public
            and name not in _MACHINERY
            and _is_ours(owner)
            and not any(issubclass(each, owner) for each in bases)
        ):
            yield name


def describe(value):
    if inspect.isclass(value):
        return f"class {signature_of(value if issubclass(value, tuple) else value.__init__)}"
    return signature_of(value) if callable(value) else "value"


def _command_lines(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for child in action.choices.values():
                yield child.prog.replace(" ", "/"), "command"
                yield from _command_lines(child)
        for flag in action.option_strings:
            yield f"{parser.prog.replace(' ', '/')}/{flag}", "flag"


def commands():
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=StopIteration) as parse:
        try:
            cli.main([])
        except StopIteration:
            return dict(_command_lines(parse.call_args.args[0]))


def present():
    """By name, what would be recorded now."""
    modules = {"braidflow": flow} | {f"braidflow.{name}": resolve(f"braidflow.{name}") for name in MODULES}
    values = {f"{path}.{name}": getattr(each, name) for path, each in modules.items() for name in _exported(each)}
    values |= {f"braidflow.{name}": resolve(f"braidflow.{name}") for name in SINGLES}
    classes = {}
    for name, value in values.items():
        if inspect.isclass(value) and _is_ours(value):
            classes.setdefault(value, name)
    found = {name: describe(value) for name, value in values.items()}
    for kind, name in classes.items():
        found |= {f"{name}.{member}": describe(getattr(kind, member)) for member in _members(kind, classes)}
        if bases := [classes[each] for each in kind.__mro__[1:] if each in classes]:
            found[name] += " < " + " ".join(bases)
    return found | commands() | {name: "setting" for each in SETTINGS for name in each.names}


def _parameters(signature):
    """The positional ones, the ones that a keyword reaches, and whether it takes any more of each."""
    given = ast.parse(f"def function{signature}: pass").body[0].args
    positional = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults + given.kw_defaults
    every = {
        each.arg: default and ast.unparse(default) for each, default in zip(positional + given.kwonlyargs, defaults)
    }
    named = {each.arg for each in given.args + given.kwonlyargs}
    return [each.arg for each in positional], named, every, bool(given.vararg), bool(given.kwarg)


def signature_break(old, new):
    """Why a call that was written for `old` may fail or change its meaning, or None."""
    (order, named, defaults, *takes_more), (new_order, new_named, new_defaults, *still_takes) = map(
        _parameters, (old, new)
    )
    if any(before and not after for before, after in zip(takes_more, still_takes)):
        return "it takes fewer arguments"
    if len(new_order) < len(order) or takes_more[0] and len(new_order) > len(order):
        return "its positional arguments have changed"
    successors = {name: name for name in named} | dict(zip(order, new_order))
    for name, successor in successors.items():
        if name in named and (successor != name or name not in new_named):
            return f"{name} has moved or gone"
        if defaults[name] is not None and defaults[name] != new_defaults[successor]:
            return f"the default of {name} has changed"
    required = [name for name, default in new_defaults.items() if default is None and name not in successors.values()]
    return f"it now needs {required[0]}" if required else None


def break_of(name, description, now):
    if description in ("command", "flag", "setting"):
        return None if name in now else "it is gone"
    try:
        value = resolve(name)
    except (AttributeError, ImportError):
        return "it is gone"
    (old, _, bases), new = description.partition(" < "), describe(value)
    if old == "value":
        return None
    if new == "value" or old.startswith("class") and not new.startswith("class"):
        return "it is another kind of thing"
    if lost := [base for base in bases.split() if not issubclass(value, resolve(base))]:
        return f"it is no longer a {lost[0]}"
    return signature_break(old.removeprefix("class "), new.removeprefix("class "))


def released():
    return dict(line.split(" ", 1) for line in RECORD.read_text().splitlines())


def breaks(record, now):
    found = {name: break_of(name, description, now) for name, description in record.items()}
    return [f"{name}: {reason}" for name, reason in found.items() if reason]


if __name__ == "__main__":
    record, now = released(), present()
    if broken := breaks(record, now):
        sys.exit("Programs written for a release would break:\n" + "\n".join(broken))
    RECORD.write_text("".join(f"{name} {description}\n" for name, description in sorted((record | now).items())))
