"""OpenCL's tests of what surrounds the ops, on a GPU."""

import pytest

import braidflow as flow
from tests.backends.opencl import test_device
from tests.backends.opencl.test_device import (  # noqa: F401
    test_a_graph_refuses_another_device_and_a_bad_label,
    test_a_graph_trains,
    test_checkpoints,
    test_compile_crosses_devices_with_gradients,
    test_gradcheck,
    test_gradients_cross_devices,
    test_indices_and_scalars_may_be_on_the_cpu,
    test_mixed_precision_training_skips_an_overflow,
    test_narrow_storage_rounds_as_the_cpu,
    test_other_optimizers,
    test_random_numbers_are_the_cpus,
    test_running_sums_of_long_lines,
    test_sparse_gradients,
    test_training_follows_the_cpu_through_a_copy_of_its_state,
)
from tests.backends.opencl.test_faults import *  # noqa: F403

pytestmark = [pytest.mark.gpu, test_device.pytestmark]


@pytest.fixture(autouse=True)
def device(monkeypatch):
    monkeypatch.setattr(test_device, "DEVICE", flow.device("cuda:0"))
    return "cuda"
