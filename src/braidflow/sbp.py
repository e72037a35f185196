"""How a global tensor lies along one axis of its placement."""

from braidflow.core.sbp import broadcast, partial_sum, sbp, split

__all__ = ["broadcast", "partial_sum", "sbp", "split"]
