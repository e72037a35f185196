"""braidflow: PyTorch's API on an asynchronous VM, with kernels generated for your processor."""

from braidflow import autograd, models, nn, ops, optim, utils
from braidflow.core.devices import device
from braidflow.core.dtypes import (
    bfloat16,
    bool,
    can_cast,
    dtype,
    float16,
    float32,
    float64,
    get_default_dtype,
    int8,
    int16,
    int32,
    int64,
    promote_types,
    uint8,
    uint16,
    uint32,
    uint64,
)
from braidflow.core.errors import OutOfMemoryError
from braidflow.core.shapes import Size
from braidflow.core.strides import memory_format
from braidflow.ops.namespace import *
from braidflow.runtime import memory
from braidflow.runtime.threads import get_num_threads, set_num_threads, synchronize
from braidflow.tensor import Tensor
from braidflow.tensor.grad_mode import *
from braidflow.version import __version__

half, float, double, short, int, long = float16, float32, float64, int16, int32, int64
contiguous_format, channels_last, channels_last_3d, preserve_format = memory_format
