__version__ = "0.1.0"

hip = None


def __getattr__(name: str) -> str | None:
    """`cuda` is the toolkit's version, such as "13.0", or None where no GPU can be used."""
    if name != "cuda":
        raise AttributeError(f"module 'braidflow.version' has no attribute {name!r}")
    from braidflow.backends.cuda import load_cupy, presence

    if not presence.gpu_count():
        return None
    major, rest = divmod(load_cupy().cuda.runtime.runtimeGetVersion(), 1000)
    return f"{major}.{rest // 10}"
