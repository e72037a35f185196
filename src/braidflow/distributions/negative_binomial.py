"""The number of successes before a given number of failures."""

from __future__ import annotations

import braidflow as flow
from braidflow.distributions import constraints
from braidflow.distributions.chances import CountedChances
from braidflow.distributions.distribution import Shape
from braidflow.ops.sampling import standard_gamma
from braidflow.tensor import Tensor


class NegativeBinomial(CountedChances):
    arg_constraints = {
        "total_count": constraints.nonnegative,
        "probs": constraints.half_open_interval(0.0, 1.0),
        "logits": constraints.real,
    }
    support = constraints.nonnegative_integer

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.logits.exp()

    @property
    def mode(self) -> Tensor:
        return ((self.total_count - 1) * self.logits.exp()).floor().clamp(min=0)

    @property
    def variance(self) -> Tensor:
        return self.mean / (-self.logits).sigmoid()

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        rates = standard_gamma(self.total_count.expand(self._extended_shape(sample_shape))) * self.logits.exp()
        return flow.poisson(rates.detach())

    def log_prob(self, value: Tensor) -> Tensor:
        self._check(value)
        count = self.total_count
        orders = (count + value).lgamma() - (value + 1).lgamma() - count.lgamma()
        return orders.masked_fill(count + value == 0, 0) + self._log_chances(value, count)
