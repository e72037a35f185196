"""What the tests that pause the VM share."""

import pytest

import braidflow as flow
from braidflow import odb


@pytest.fixture(autouse=True)
def running_again():
    flow.synchronize()
    yield
    odb.clear_breakpoints()
    odb.stop_on_nan(False)
    odb.restart_vm_scheduler()
    odb.restart_vm_worker()
    flow.synchronize()
