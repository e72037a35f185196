"""Datasets, samplers and the loader that turns them into batches."""

from braidflow.utils.data.collate import *
from braidflow.utils.data.dataloader import *
from braidflow.utils.data.dataset import *
from braidflow.utils.data.distributed import *
from braidflow.utils.data.sampler import *
from braidflow.utils.data.worker_info import *
