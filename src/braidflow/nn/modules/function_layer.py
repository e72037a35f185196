"""Layers that only remember options for a function of `nn.functional`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from braidflow.nn import functional as F
from braidflow.nn.modules.module import Module

Layer = TypeVar("Layer", bound="FunctionLayer")


def _take_field(cls: type, name: str) -> inspect.Parameter:
    """Moves the default off the class, where it would hide a buffer or a parameter of that name."""
    default = vars(cls).get(name, inspect.Parameter.empty)
    if name in vars(cls):
        delattr(cls, name)
    return inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default)


class FunctionLayer(Module):
    """A subclass lists its options as annotated fields, like a dataclass, and names its function with `@calls`."""

    _fields: ClassVar[dict[str, inspect.Parameter]]
    _function: ClassVar[str]
    _signature: ClassVar[inspect.Signature]
    _passed: ClassVar[tuple[str, ...]]
    _shown: ClassVar[str]

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        # The annotations of a user's subclass are not options.
        if cls.__module__.startswith(__name__.rpartition(".")[0]):
            cls._fields = {name: _take_field(cls, name) for name in inspect.get_annotations(cls)}

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__()
        try:
            bound = self._signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise TypeError(f"{type(self).__name__}{self._signature}: {error}") from None
        bound.apply_defaults()
        self._configure(**bound.arguments)

    def _configure(self, **options: Any) -> None:
        """Stores the options. Subclasses extend it to check or complete them."""
        for name, value in options.items():
            setattr(self, name, value)

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        return getattr(F, self._function)(*inputs, **keywords, **{name: getattr(self, name) for name in self._passed})

    def extra_repr(self) -> str:
        marker = "inplace=True" if vars(self).get("inplace") else ""
        return self._shown.format(**vars(self), marker=marker).strip(", ")


def calls(
    function: str, shown: str | None = None, passed: tuple[str, ...] | None = None
) -> Callable[[type[Layer]], type[Layer]]:
    """Completes a FunctionLayer. Its fields, inherited ones first, become the constructor's arguments.

    `passed` names the attributes that the function gets as keywords, and `shown` is the template for printing. Both
    default to all the fields. In the template, `{marker}` is "inplace=True" or nothing.
    """

    def complete(cls: type[Layer]) -> type[Layer]:
        fields: dict[str, inspect.Parameter] = {}
        for base in reversed(cls.__mro__):
            fields.update(vars(base).get("_fields", {}))
        cls._function, cls._signature = function, inspect.Signature(list(fields.values()))
        cls._passed = tuple(fields) if passed is None else passed
        everything = ", ".join("{marker}" if name == "inplace" else f"{name}={{{name}!r}}" for name in fields)
        cls._shown = everything if shown is None else shown
        if "__init__" not in vars(cls):
            _show_signature(cls)
        return cls

    return complete


def _show_signature(cls: Any) -> None:
    """Gives the class a constructor of its own, so that `help` and `inspect.signature` list the options."""

    def __init__(self: FunctionLayer, *arguments: Any, **keywords: Any) -> None:
        FunctionLayer.__init__(self, *arguments, **keywords)

    receiver = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    vars(__init__)["__signature__"] = inspect.Signature([receiver, *cls._signature.parameters.values()])
    cls.__init__ = __init__
