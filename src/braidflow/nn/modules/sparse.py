"""Tables of vectors that are looked up by index."""

from __future__ import annotations

from typing import Any

from braidflow.nn import functional as F
from braidflow.nn import init
from braidflow.nn.modules.module import Module
from braidflow.nn.parameter import Parameter, empty_parameter
from braidflow.tensor import Tensor
from braidflow.tensor.grad_mode import no_grad

__all__ = ["Embedding", "EmbeddingBag"]


class _Table(Module):
    # The options that are printed, each unless it has the value given here.
    _defaults: dict[str, Any]

    def _configure(
        self, shape: tuple[int, int], weight: Tensor | None, device: Any, dtype: Any, **options: Any
    ) -> None:
        name = type(self).__name__
        self.num_embeddings, self.embedding_dim = rows, _ = shape
        if (padding := options["padding_idx"]) is not None:
            if not -rows <= padding < rows:
                raise AssertionError(f"{name}: padding_idx={padding} must be within num_embeddings={rows}")
            options["padding_idx"] %= rows
        vars(self).update(options)
        if weight is None:
            self.weight = empty_parameter(*shape, device=device, dtype=dtype)
            self.reset_parameters()
        elif weight.shape != shape:
            raise AssertionError(f"{name}: expected a weight of shape {list(shape)}, not {list(weight.shape)}")
        else:
            self.weight = Parameter(weight, requires_grad=weight.dtype.is_differentiable)

    @classmethod
    def _from_table(cls, embeddings: Tensor, freeze: bool, **options: Any) -> Any:
        if embeddings.ndim != 2:
            raise AssertionError(f"from_pretrained: embeddings must be 2-D, but have shape {list(embeddings.shape)}")
        return cls(*embeddings.shape, _weight=embeddings, **options).requires_grad_(not freeze)

    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        if self.padding_idx is not None:
            with no_grad():
                self.weight[self.padding_idx].zero_()

    def extra_repr(self) -> str:
        changed = [name for name, default in self._defaults.items() if getattr(self, name) != default]
        options = "".join(f", {name}={getattr(self, name)!r}" for name in changed)
        return f"{self.num_embeddings}, {self.embedding_dim}{options}"


class Embedding(_Table):
    """Indices (*) -> vectors (*, embedding_dim). The row `padding_idx` starts at zero and gets no gradient."""

    _defaults = {"padding_idx": None, "max_norm": None, "norm_type": 2, "scale_grad_by_freq": False}

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        options = dict(zip(self._defaults, (padding_idx, max_norm, norm_type, scale_grad_by_freq)), sparse=sparse)
        self._configure((num_embeddings, embedding_dim), _weight, device, dtype, **options)
        if _freeze:
            self.weight.requires_grad_(False)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Embedding:
        options = dict(zip(cls._defaults, (padding_idx, max_norm, norm_type, scale_grad_by_freq)), sparse=sparse)
        return cls._from_table(embeddings, freeze, **options)

    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(
            input, self.weight, self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        )


class EmbeddingBag(_Table):
    """The sum, mean or maximum of each bag's vectors. A bag is a row of 2-D indices, or a run of 1-D ones."""

    _defaults = {"max_norm": None, "norm_type": 2, "scale_grad_by_freq": False, "mode": None, "padding_idx": None}

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.include_last_offset = include_last_offset
        options = dict(zip(self._defaults, (max_norm, norm_type, scale_grad_by_freq, mode, padding_idx)), sparse=sparse)
        self._configure((num_embeddings, embedding_dim), _weight, device, dtype, **options)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> EmbeddingBag:
        options = dict(zip(cls._defaults, (max_norm, norm_type, scale_grad_by_freq, mode, padding_idx)), sparse=sparse)
        return cls._from_table(embeddings, freeze, include_last_offset=include_last_offset, **options)

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        options = {name: getattr(self, name) for name in (*self._defaults, "sparse", "include_last_offset")}
        return F.embedding_bag(input, self.weight, offsets, per_sample_weights=per_sample_weights, **options)
