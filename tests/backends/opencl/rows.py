"""Runs a row of the op sample table on a device, against PyTorch's CPU."""

import functools
import warnings
from dataclasses import replace

import torch

import braidflow as flow
from tests.ops import test_table as table
from tests.support import assert_matches

FACTORIES = (
    "arange empty eye full linspace logspace ones rand randint randn randperm tensor tril_indices triu_indices zeros"
)


class OnDevice:
    """braidflow, with factories that name the device. A default device would hide an op's own CPU tensors."""

    def __init__(self, device="opencl"):
        self._device = device

    def __getattr__(self, name):
        found = getattr(flow, name)
        return functools.partial(found, device=self._device) if name in FACTORIES.split() else found


def placed(result, device):
    assert {str(each.device) for each in table.flat(result)} <= {f"{device}:0"}
    return result


def compare(row, dtype, layout, order=1, device="opencl"):
    """Checks values, strides, errors and gradients, and returns the ops that ran on the CPU."""

    def function(library, *inputs):
        result = row.function(library, *inputs)
        return result if library is torch else placed(result, device)

    checked = replace(row, function=function)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", flow.opencl.CpuFallbackWarning)
        table.compare_values(checked, dtype, layout, OnDevice(device))
        if order and table.differentiable(row) and table.accepted(row, dtype, layout):
            ours = placed(table.derivatives(OnDevice(device), row, dtype, layout, order), device)
            assert_matches(ours, table.derivatives(torch, row, dtype, layout, order))
    return {str(each.message).split()[0] for each in caught if each.category is flow.opencl.CpuFallbackWarning}
