"""Batch normalization over the batches of all ranks."""

from __future__ import annotations

import math
from typing import Any

from braidflow.autograd.function import Function, once_differentiable
from braidflow.core import dtypes
from braidflow.nn.modules.batchnorm import _BatchNorm
from braidflow.nn.modules.module import Module
from braidflow.ops import batch_norm_stages as stages
from braidflow.ops.batch_norm_stages import along_channels, other_dims
from braidflow.ops.joining import cat
from braidflow.tensor import Tensor, apply
from braidflow.tensor.state import state

__all__ = ["SyncBatchNorm"]


def _summed(vectors: Any, group: Any) -> Any:
    """Over the ranks, in one collective. Those load on first use, which keeps the import of `nn` quick."""
    from braidflow import distributed

    joined = cat(list(vectors))
    distributed.all_reduce(joined, group=group)
    return joined.split([len(each) for each in vectors])


def _moments(input: Tensor, group: Any) -> tuple[Tensor, Tensor, Any, float]:
    """The sums of the values and of their squares, the pivot from which those are measured, and the count."""
    own = input.new_full((1,), input.shape[0] * math.prod(input.shape[2:]), dtype=dtypes.float64)
    *sums, total = _summed((*apply(stages.MOMENTS, (input,), (other_dims(input),)), own), group)
    count, pivot = total.item(), 0.0
    if input.dtype is dtypes.float64 and count:
        # Only narrower types leave the sums digits to spare.
        pivot = sums[0] / count
        sums = _summed(apply(stages.MOMENTS, (input - along_channels(pivot, input),), (other_dims(input),)), group)
    return sums[0], sums[1], pivot, count


class _Normalize(Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, group: Any
    ) -> tuple[Tensor, Tensor, Tensor, float]:
        first, second, pivot, count = _moments(input, group)
        if count == 1:
            raise ValueError("Expected more than 1 value per channel when training, but all ranks together have 1")
        # With no values at all, any count gives statistics that nothing reads, and gradients of zero.
        ctx.count, ctx.group = count or 2.0, group
        operands = (first, second, pivot, 1.0 if weight is None else weight, ctx.count, eps)
        wide = dtypes.arithmetic_type(input.dtype)
        mean, inverse_deviation, variance, scale = apply(stages.STATISTICS, operands, (wide,))
        ctx.save_for_backward(input, weight, mean, inverse_deviation)
        ctx.mark_non_differentiable(mean, variance)
        return stages.normalized(input, mean, scale, bias), mean, variance, count

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, *unused: Any) -> tuple[Any, ...]:
        input, weight, mean, inverse_deviation = ctx.saved_tensors
        sums = apply(stages.GRADIENT_SUMS, (grad, input, along_channels(mean, input)), (other_dims(input),))
        rest = (inverse_deviation, 1.0 if weight is None else weight, ctx.count)
        # The parameters' gradients are this rank's alone, like those of every other layer.
        grads = [None, *apply(stages.FACTORS, (*sums, *rest), (mean.dtype,))[:2], None, None]
        if ctx.needs_input_grad[0]:
            factors = apply(stages.FACTORS, (*_summed(sums, ctx.group), *rest), (mean.dtype,))[2:]
            vectors = (along_channels(each, input) for each in (mean, *factors))
            grads[0] = apply(stages.INPUT_GRADIENT, (grad, input, *vectors), (input.dtype,))
        return tuple([each if needed else None for each, needed in zip(grads, ctx.needs_input_grad)])


class SyncBatchNorm(_BatchNorm):
    """In training, the statistics cover the inputs of every rank in the group, which may differ in size or be empty."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)
        self.process_group = process_group

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2:
            raise ValueError(f"SyncBatchNorm: expected at least 2D input (got shape {list(input.shape)})")

    def forward(self, input: Tensor) -> Tensor:
        from braidflow import distributed

        # A global tensor's statistics cover its whole batch anyway.
        if not self.training or input.is_global or input.is_meta or distributed.get_world_size(self.process_group) < 2:
            return super().forward(input)
        if state.tracer is not None:
            state.tracer.refuse("calls SyncBatchNorm on a local tensor", "use global tensors, with the batch split")
        self._check_input_dim(input)
        if self.eps <= 0:
            raise ValueError(f"SyncBatchNorm: eps must be positive, but got {self.eps}")
        vectors = {name: getattr(self, name) for name in ("weight", "bias", "running_mean", "running_var")}
        metas = {name: each._layout.meta for name, each in vectors.items() if each is not None}
        stages.checked_statistic(input._layout.meta, **metas)
        result, mean, variance, count = _Normalize.apply(input, self.weight, self.bias, self.eps, self.process_group)
        if self.track_running_stats:
            momentum = self._count_batch()
            if count:
                stages.track(self.running_mean, mean, momentum)
                stages.track(self.running_var, variance, momentum)
        return result

    @classmethod
    def convert_sync_batchnorm(cls, module: Module, process_group: Any = None) -> Module:
        """Replaces each batch norm in the module by one of this class, with the same parameters and buffers."""
        result = module
        if isinstance(module, _BatchNorm):
            options = module.eps, module.momentum, module.affine, module.track_running_stats
            result = cls(module.num_features, *options, process_group)
            for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked", "training"):
                setattr(result, name, getattr(module, name))
        for name, child in list(module._modules.items()):
            if child is not None:
                result.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return result
