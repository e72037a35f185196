"""The functions that `braidflow` exports. `ops.registration` fills this module; namespace.pyi lists what it holds."""

__all__: list[str] = []
