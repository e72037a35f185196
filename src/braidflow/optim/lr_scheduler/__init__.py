"""Learning-rate schedules. Their attributes have PyTorch's names, so state dicts go both ways."""

from braidflow.optim.lr_scheduler.base import *
from braidflow.optim.lr_scheduler.combined import *
from braidflow.optim.lr_scheduler.cyclic import *
from braidflow.optim.lr_scheduler.decay import *
from braidflow.optim.lr_scheduler.functions import *
from braidflow.optim.lr_scheduler.plateau import *
