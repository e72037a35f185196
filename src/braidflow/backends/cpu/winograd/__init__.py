"""3x3 convolutions by Winograd's F(4x4, 3x3): 36 multiplications for a tile, where the plain sum needs 144."""

from braidflow.backends.cpu.winograd.filters import panels_of
from braidflow.backends.cpu.winograd.forward import convolve
from braidflow.backends.cpu.winograd.tiles import is_faster
from braidflow.backends.cpu.winograd.weights import sums_at_once, weight_gradient

__all__ = ["convolve", "is_faster", "panels_of", "sums_at_once", "weight_gradient"]
