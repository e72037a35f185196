"""Distances between vectors."""

from __future__ import annotations

from typing import Any

from braidflow.nn.modules.function_layer import FunctionLayer, calls
from braidflow.tensor import Tensor

__all__ = ["CosineSimilarity", "PairwiseDistance"]


@calls("pairwise_distance", shown="", passed=("eps", "keepdim"))
class PairwiseDistance(FunctionLayer):
    p: float = 2.0
    eps: float = 1e-6
    keepdim: bool = False

    def _configure(self, **options: Any) -> None:
        # PyTorch stores the order under another name.
        super()._configure(norm=options.pop("p"), **options)

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return super().forward(x1, x2, self.norm)


@calls("cosine_similarity", shown="")
class CosineSimilarity(FunctionLayer):
    dim: int = 1
    eps: float = 1e-8
