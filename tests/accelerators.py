"""Marks a test that takes a `device`, to run on each kind of accelerator."""

import pytest

import braidflow as flow

on_each_accelerator = pytest.mark.parametrize(
    "device", [flow.device("opencl:0"), pytest.param(flow.device("cuda:0"), marks=pytest.mark.gpu)], ids=str
)
