"""`braidflow predict`: runs an ONNX model and times it."""

from __future__ import annotations

import argparse
import statistics
import sys
import time
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from braidflow.core.devices import ACCELERATORS


def _named(text: str) -> tuple[str, str]:
    name, sign, value = text.partition("=")
    if not sign:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, but got {text!r}")
    return name, value


def _named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, value = _named(text)
    sizes = value.split("x") if value else []
    if not all(map(str.isdecimal, sizes)):
        raise argparse.ArgumentTypeError(f"expected a shape such as {name}=1x128, but got {text!r}")
    return name, tuple(map(int, sizes))


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "predict",
        help="run an ONNX model and time it",
        description="An input without a file gets random floats, or ones if it holds integers. A symbolic size is 1, "
        "unless a file or a shape sets it.",
    )
    repeated = {"action": "append", "default": []}
    parser.add_argument("model", metavar="model.onnx")
    parser.add_argument("--input", type=_named, metavar="NAME=FILE.npy", help="an input's values", **repeated)
    parser.add_argument("--shape", type=_named_shape, metavar="NAME=1x128", help="an input's shape", **repeated)
    parser.add_argument("--device", default="cpu", help=f"cpu, which is the default, or {' or '.join(ACCELERATORS)}")
    parser.add_argument("--threads", type=int, metavar="N", help="the threads that work on a call")
    parser.add_argument("--precision", default="float32", choices=["float32", "float16"], help="storage on a device")
    parser.add_argument(
        "--tune", action="store_true", help="on the CPU or OpenCL, time each product's tilings and keep the best"
    )
    parser.add_argument("--repeat", type=int, default=10, metavar="N", help="the timed calls after the first; 10")
    parser.add_argument("--output", metavar="FILE.npz", help="save the outputs by name, or a lone one as FILE.npy")


def _read(path: str) -> np.ndarray:
    with open(path, "rb") as file:
        try:
            return np.lib.format.read_array(file)
        except ValueError as error:
            raise ValueError(f"{path} is not a .npy file of numbers: {error}") from None


def _inputs(ports: Sequence[Any], arrays: dict[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    names, random = [port.name for port in ports], np.random.default_rng(0)
    for name in shapes:
        if name not in names or name in arrays:
            raise ValueError(f"--shape must name one of {names} that has no --input, but names {name!r}")
    given = {**shapes, **{name: array.shape for name, array in arrays.items()}}
    sizes = {own: size for port in ports for own, size in zip(port.shape or (), given.get(port.name, ())) if own}
    for name, element, declared, containers in ports:
        if name in arrays:
            continue
        if containers or element is None or (declared is None and name not in shapes):
            raise ValueError(f"the model does not say what its input {name!r} is like; give --input or --shape")
        shape = shapes.get(name, [own if isinstance(own, int) else sizes.get(own, 1) for own in declared or ()])
        values = random.standard_normal(shape, np.float32) if element.is_floating_point else np.ones(shape)
        arrays[name] = np.asarray(values, element.numpy)
    return arrays


def _described(value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return "absent" if value is None else f"a sequence of {len(value)}"
    span = f", from {float(value.min()):.6g} to {float(value.max()):.6g}" if value.size else ""
    return f"{value.dtype}{list(value.shape)}{span}"


def _save(path: str, outputs: Mapping[str, Any]) -> None:
    if others := [name for name, value in outputs.items() if not isinstance(value, np.ndarray)]:
        raise ValueError(f"--output saves only arrays, which {others} are not")
    if path.endswith(".npy"):
        return np.save(path, *outputs.values())
    # `savez` takes the names as keywords, among which are its own.
    with zipfile.ZipFile(path, "w") as archive:
        for name, value in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, value)


def _predict(options: argparse.Namespace) -> None:
    from braidflow.lite import Predictor

    if options.repeat < 0:
        raise ValueError(f"--repeat cannot be negative, but is {options.repeat}")
    arrays, start = {name: _read(path) for name, path in options.input}, time.perf_counter()
    predictor = Predictor(
        options.model, options.device, options.threads, precision=options.precision, tune=options.tune
    )
    loading = time.perf_counter() - start
    if (options.output or "").endswith(".npy") and len(predictor.outputs) > 1:
        raise ValueError(f"a .npy file holds one array, but the outputs are {predictor.output_names}; name a .npz file")
    inputs, times = _inputs(predictor.inputs, arrays, dict(options.shape)), []
    for _ in range(1 + options.repeat):
        start = time.perf_counter()
        results = predictor.run(inputs)
        times.append(1000 * (time.perf_counter() - start))
    outputs = dict(zip(predictor.output_names, results))
    for side, values in (("input ", inputs), ("output", outputs)):
        print(*(f"{side}  {name}: {_described(value)}" for name, value in values.items()), sep="\n")
    print(f"device  {predictor.device}, {predictor.precision}, threads={predictor.threads}")
    if predictor.cpu_ops:
        print(f"on the CPU: {', '.join(predictor.cpu_ops)}")
    print(f"load    {1000 * loading:.1f} ms\nfirst   {times.pop(0):.3f} ms")
    if times:
        spread = f"least {min(times):.3f}, most {max(times):.3f}"
        print(f"median  {statistics.median(times):.3f} ms of {len(times)} calls ({spread})")
    if options.output:
        _save(options.output, outputs)


def run(options: argparse.Namespace) -> None:
    try:
        _predict(options)
    except (
        ValueError,
        TypeError,
        LookupError,
        ArithmeticError,
        OSError,
        ImportError,
        RuntimeError,
        MemoryError,
    ) as error:
        sys.exit(f"braidflow predict: {error}")
