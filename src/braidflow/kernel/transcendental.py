"""Transcendental functions of kernel values."""

from __future__ import annotations

from braidflow.kernel.math import library
from braidflow.kernel.values import Value


def exp(value: Value) -> Value:
    return library("exp", value)


def log(value: Value) -> Value:
    return library("log", value)


def tanh(value: Value) -> Value:
    return library("tanh", value)


def erf(value: Value) -> Value:
    return library("erf", value)


def sin(value: Value) -> Value:
    return library("sin", value)


def cos(value: Value) -> Value:
    return library("cos", value)
