"""A layer that mixes the groups of a grouped convolution."""

from braidflow.nn.modules.function_layer import FunctionLayer, calls

__all__ = ["ChannelShuffle"]


@calls("channel_shuffle")
class ChannelShuffle(FunctionLayer):
    """Splits the channels of (N, C, *) into groups, and takes one from each group in turn."""

    groups: int
