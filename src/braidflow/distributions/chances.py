"""What distributions that take either probabilities or logits share."""

from __future__ import annotations

from typing import Any

import braidflow as flow
from braidflow.distributions import constraints
from braidflow.distributions.distribution import Distribution
from braidflow.distributions.utils import (
    broadcast_all,
    lazy_property,
    logits_to_probs,
    probs_to_logits,
)
from braidflow.tensor import Tensor


def either(probs: Any, logits: Any) -> tuple[str, Any]:
    if (probs is None) == (logits is None):
        raise ValueError("Either `probs` or `logits` must be specified, but not both.")
    return ("logits", logits) if probs is None else ("probs", probs)


class Chances(Distribution):
    """Keeps the form that it was given, and derives the other on first use."""

    _is_binary = True
    _batched = {"probs": 0, "logits": 0, "_param": 0}
    arg_constraints = {"probs": constraints.unit_interval, "logits": constraints.real}

    def __init__(
        self,
        probs: Tensor | float | None = None,
        logits: Tensor | float | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._keep(*either(probs, logits))
        super().__init__(self._param.shape, validate_args=validate_args)

    def _keep(self, name: str, value: Tensor | float) -> None:
        (self._param,) = broadcast_all(value)
        setattr(self, name, self._param)

    @lazy_property
    def probs(self) -> Tensor:
        return logits_to_probs(self.logits, self._is_binary)

    @lazy_property
    def logits(self) -> Tensor:
        return probs_to_logits(self.probs, self._is_binary)

    @property
    def param_shape(self) -> flow.Size:
        return self._param.shape

    def _enumerated(self, count: int, dtype: flow.dtype, expand: bool) -> Tensor:
        values = flow.arange(count, dtype=dtype, device=self._param.device).view(-1, *[1] * len(self.batch_shape))
        return values.expand(-1, *self.batch_shape) if expand else values

    def _log_chances(self, successes: Tensor | float, failures: Tensor | float) -> Tensor:
        """The logarithm of the chance of one sequence of binary trials."""
        logsigmoid, lowest = flow.nn.functional.logsigmoid, flow.finfo(self.logits.dtype).min
        return successes * logsigmoid(self.logits).clamp(lowest) + failures * logsigmoid(-self.logits).clamp(lowest)


class CountedChances(Chances):
    """With a count of trials."""

    _batched = {"total_count": 0, **Chances._batched}

    def __init__(
        self,
        total_count: Tensor | float,
        probs: Tensor | float | None = None,
        logits: Tensor | float | None = None,
        validate_args: bool | None = None,
    ) -> None:
        name, value = either(probs, logits)
        count, value = broadcast_all(total_count, value)
        self.total_count = count.to(value.dtype)
        super().__init__(validate_args=validate_args, **{name: value})
