"""Finds the forward call behind a backward step that fails or makes NaN. It waits for every gradient, so it is slow."""

from __future__ import annotations

from braidflow.tensor.nodes import Anomalies

__all__ = ["detect_anomaly", "is_anomaly_enabled", "set_detect_anomaly"]


def is_anomaly_enabled() -> bool:
    return Anomalies.enabled


class detect_anomaly:
    def __init__(self, check_nan: bool = True) -> None:
        self._wanted = (True, check_nan)

    def __enter__(self) -> None:
        self._previous = (Anomalies.enabled, Anomalies.check_nan)
        Anomalies.enabled, Anomalies.check_nan = self._wanted

    def __exit__(self, *exception: object) -> None:
        Anomalies.enabled, Anomalies.check_nan = self._previous


class set_detect_anomaly(detect_anomaly):
    """Takes effect at once, so it also works as a plain call."""

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        self._wanted = (mode, check_nan)
        super().__enter__()

    def __enter__(self) -> None:
        Anomalies.enabled, Anomalies.check_nan = self._wanted
