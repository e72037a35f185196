"""The layers, in the files where PyTorch has them."""

from braidflow.nn.modules.activation import *
from braidflow.nn.modules.batchnorm import *
from braidflow.nn.modules.container import *
from braidflow.nn.modules.conv import *
from braidflow.nn.modules.distance import *
from braidflow.nn.modules.dropout import *
from braidflow.nn.modules.flatten import *
from braidflow.nn.modules.fold import *
from braidflow.nn.modules.linear import *
from braidflow.nn.modules.loss import *
from braidflow.nn.modules.module import *
from braidflow.nn.modules.padding import *
from braidflow.nn.modules.pixelshuffle import *
from braidflow.nn.modules.pooling import *
