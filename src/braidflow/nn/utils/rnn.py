"""Batches of sequences that differ in length."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from braidflow.ops import namespace as ops
from braidflow.tensor import Tensor


def pad_sequence(
    sequences: Iterable[Tensor], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    """N tensors (length, *) -> (longest, N, *), or (N, longest, *) with `batch_first`."""
    listed = list(sequences)
    if not listed:
        raise RuntimeError("pad_sequence: received an empty list of sequences")
    if padding_side not in ("left", "right"):
        raise RuntimeError(f"pad_sequence: padding_side must be 'left' or 'right', not {padding_side!r}")
    first, longest = listed[0], max(map(len, listed))
    if any(sequence.shape[1:] != first.shape[1:] for sequence in listed):
        shapes = [list(sequence.shape) for sequence in listed]
        raise RuntimeError(f"pad_sequence: only the first dimension may differ, but the shapes are {shapes}")
    padding = first.new_full((longest, *first.shape[1:]), padding_value)
    step = 1 if padding_side == "right" else -1
    padded = [ops.cat([sequence.to(first.dtype), padding[len(sequence) :]][::step]) for sequence in listed]
    return ops.stack(padded, 0 if batch_first else 1)


def unpad_sequence(padded_sequences: Tensor, lengths: Iterable[Any], batch_first: bool = False) -> list[Tensor]:
    """The sequences of a batch that was padded on the right."""
    rows = padded_sequences.unbind(0 if batch_first else 1)
    return [row[: int(length)].clone() for row, length in zip(rows, lengths, strict=True)]
