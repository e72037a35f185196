__version__ = "0.1.0"

# The GPU toolkits that this build uses.
cuda = hip = None
