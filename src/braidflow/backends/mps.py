"""Apple's GPUs, for which there is no back end."""


def is_available() -> bool:
    return False


is_built = is_available
