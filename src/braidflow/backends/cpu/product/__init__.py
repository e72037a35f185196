"""The one register-tiled product that serves matmul and all three directions of convolution."""

from braidflow.backends.cpu.product.launch import (
    Batch,
    is_shallow,
    multiply,
    multiply_transposed,
    product_type,
    unpacked_type,
)

__all__ = ["Batch", "is_shallow", "multiply", "multiply_transposed", "product_type", "unpacked_type"]
