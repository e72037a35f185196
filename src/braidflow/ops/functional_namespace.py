"""The functions of `braidflow.nn.functional`. `ops.registration` fills this module; its stub lists what it holds."""

__all__: list[str] = []
