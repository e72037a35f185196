"""Context managers and decorators that turn the recording of gradients on and off."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any

from braidflow.tensor.state import state

__all__ = ["enable_grad", "inference_mode", "is_grad_enabled", "no_grad", "set_grad_enabled"]


def is_grad_enabled() -> bool:
    return state.grad_enabled


class _GradMode:
    mode: bool

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        # `@no_grad` without parentheses.
        return cls()(arguments[0]) if arguments and callable(arguments[0]) else super().__new__(cls)

    def __init__(self) -> None:
        self._previous: list[bool] = []

    def __enter__(self) -> None:
        self._previous.append(state.grad_enabled)
        state.grad_enabled = self.mode

    def __exit__(self, *exception: object) -> None:
        state.grad_enabled = self._previous.pop()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def within(action: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
            previous, state.grad_enabled = state.grad_enabled, self.mode
            try:
                return action(*arguments, **keywords)
            finally:
                state.grad_enabled = previous

        def call(*arguments: Any, **keywords: Any) -> Any:
            return within(function, *arguments, **keywords)

        def generate(*arguments: Any, **keywords: Any) -> Generator[Any, Any, Any]:
            # The mode holds while the generator runs, and not while its consumer does.
            generator = function(*arguments, **keywords)
            resume, message = generator.send, None
            while True:
                try:
                    item = within(resume, message)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, message = generator.send, (yield item)
                except BaseException as error:
                    resume, message = generator.throw, error

        return functools.wraps(function)(generate if inspect.isgeneratorfunction(function) else call)


class no_grad(_GradMode):
    mode = False


class enable_grad(_GradMode):
    mode = True


class inference_mode(_GradMode):
    """As `no_grad`. Its results are ordinary tensors, free of the limits that PyTorch puts on them."""

    def __init__(self, mode: bool = True) -> None:
        super().__init__()
        self.mode = not mode


class set_grad_enabled(_GradMode):
    """Takes effect at once, so it also works as a plain call."""

    def __init__(self, mode: bool) -> None:
        self.mode = bool(mode)
        self._previous = [state.grad_enabled]
        state.grad_enabled = self.mode

    def __enter__(self) -> None:
        if not self._previous:
            super().__enter__()
        state.grad_enabled = self.mode

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self.__exit__()
        return super().__call__(function)
