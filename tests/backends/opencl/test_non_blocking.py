"""Downloads that do not wait for the device."""

import threading

import pytest

import braidflow as flow
from braidflow.backends.drivers import driver_of
from braidflow.core import devices

DOWNLOADS = {
    "to": lambda x: x.to("cpu", non_blocking=True),
    "converted": lambda x: x.to("cpu", flow.float64, True),
    "cpu": lambda x: x.cpu(non_blocking=True),
    "copy_": lambda x: flow.empty(4).copy_(x, non_blocking=True),
}


@pytest.mark.parametrize("name", DOWNLOADS)
def test_the_call_returns_before_the_bytes_arrive(name, monkeypatch):
    driver, released, waits = driver_of(devices.resolve("opencl")), threading.Event(), []
    read_later = driver.read_later

    def held_back(source, size):
        arrived = read_later(source, size)
        return lambda: waits.append(released.wait(10)) or arrived()

    monkeypatch.setattr(driver, "read_later", held_back)
    x = flow.arange(6.0).to("opencl")
    result = DOWNLOADS[name](x[2:])
    released.set()
    x.zero_()
    assert (result + 1).tolist() == [3, 4, 5, 6] and waits == [True]
    assert x.cpu().tolist() == [0] * 6 and waits == [True]
