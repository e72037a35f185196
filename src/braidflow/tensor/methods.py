"""The methods that ops give to tensors. `ops.registration` fills this class; methods.pyi lists what it holds."""

from braidflow._native import Handle


class TensorMethods(Handle):
    __slots__ = ()
