"""Gradient rules for ops that have no gradient, so that asking for one is an error and not a silent zero."""

from __future__ import annotations

from typing import NoReturn

from braidflow.core.op import Rule


def missing_gradient(name: str) -> Rule:
    def rule() -> NoReturn:
        raise NotImplementedError(f"the derivative for '{name}' is not implemented; detach() its input")

    return rule
