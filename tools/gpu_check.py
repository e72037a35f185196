"""Runs the tests, the demo and the benchmarks that need an NVIDIA GPU, and writes one report. It needs no network."""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "build" / "gpu-check"
TOTAL_SECONDS = 570
# A part that is out of time is interrupted first, so that pytest can say what it has found.
GRACE_SECONDS = 8
REPORTED_LINES = 150
TABLE = "tests/backends/cuda/test_op_table.py"
DEMO = "from examples import digits; assert digits.main(['--device', 'cuda']) >= 0.97, 'the accuracy is too low'"
OPENCL_GPU = (
    "import pyopencl, braidflow.backends.opencl as own; assert own.devices()[0].type & pyopencl.device_type.GPU"
)


class Part(NamedTuple):
    name: str
    # The interpreter's arguments.
    arguments: list[str]
    seconds: float


class Outcome(NamedTuple):
    name: str
    # None if it passed.
    failure: str | None
    seconds: float
    output: str


def missing_gpu():
    """Why there is no GPU to use, or None. It must not import braidflow, which may not be built yet."""
    try:
        import cupy

        return None if cupy.cuda.runtime.getDeviceCount() else "the driver sees none"
    except (ImportError, RuntimeError) as error:
        return f"{type(error).__name__}: {error}"


def environment():
    own = {"BRAIDFLOW_CACHE_DIR": str(FOLDER / "kernels"), "PYTHONUNBUFFERED": "1", "TQDM_DISABLE": "1"}
    paths = [str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return own | os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}


def succeeds(source):
    with contextlib.suppress(subprocess.TimeoutExpired):
        return not subprocess.run(
            [sys.executable, "-c", source], env=environment(), capture_output=True, timeout=20
        ).returncode
    return False


def run(part, deadline, folder):
    start, log = time.monotonic(), folder / f"{part.name.replace(' ', '-')}.log"
    limit = max(0, min(part.seconds, deadline - start))
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, *part.arguments],
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            cwd=ROOT,
            env=environment(),
            start_new_session=True,
        )
        try:
            failure = f"exit code {process.returncode}" if process.wait(limit) else None
        except subprocess.TimeoutExpired:
            failure = f"not finished in {limit:.0f} s"
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
        finally:
            # Its children too, which would disturb the timings that follow.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    print(f"{part.name}: {f'FAILED, {failure}' if failure else 'passed'}", flush=True)
    return Outcome(part.name, failure, time.monotonic() - start, log.read_text(errors="replace"))


def report(outcomes, notes):
    lines = ["# GPU check", "", "| Part | Outcome | Seconds |", "|---|---|---|"]
    for name, failure, seconds, _ in outcomes:
        lines.append(f"| {name} | {f'FAILED, {failure}' if failure else 'passed'} | {seconds:.0f} |")
    lines += ["", *notes]
    for each in outcomes:
        lines += ["", f"## {each.name}", "", "```", *each.output.splitlines()[-REPORTED_LINES:], "```"]
    return "\n".join(lines) + "\n"


def check(stages, folder, deadline, notes=()):
    """Whether all passed. The parts of a stage run together, and the report is rewritten after each stage."""
    folder.mkdir(parents=True, exist_ok=True)
    outcomes = []
    for stage in stages:
        with ThreadPoolExecutor(len(stage)) as pool:
            outcomes += pool.map(lambda part: run(part, deadline, folder), stage)
        (folder / "report.md").write_text(report(outcomes, notes))
    print(f"the report is {folder / 'report.md'}")
    return not any(each.failure for each in outcomes)


def build_runtime(folder=FOLDER / "native", prefix=ROOT / "src"):
    """Puts the native module beside the source, without pip."""
    import nanobind

    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "Python_EXECUTABLE": sys.executable,
        "nanobind_DIR": nanobind.cmake_dir(),
    }
    for arguments in (
        ["-S", ROOT, "-B", folder, "-G", "Ninja", *(f"-D{name}={value}" for name, value in settings.items())],
        ["--build", folder],
        ["--install", folder, "--prefix", prefix],
    ):
        subprocess.run(["cmake", *arguments], check=True, env=os.environ | {"PATH": search})


def tests(name, workers, *arguments):
    spread = ["-n", str(workers)] if importlib.util.find_spec("xdist") else []
    return Part(name, ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *spread, *arguments], 210)


def stages(notes):
    """Each is decided when the one before it has run."""
    if not succeeds("import braidflow"):
        yield [Part("build", ["-c", "from tools import gpu_check; gpu_check.build_runtime()"], 90)]
    cores = len(os.sched_getaffinity(0))
    # Named, since collecting the whole suite would import packages that only other tests need.
    marked = [path for path in sorted((ROOT / "tests").rglob("test_*.py")) if "mark.gpu" in path.read_text()]
    others = [str(path) for path in marked if path != ROOT / TABLE]
    together = [
        Part("doctor", ["-m", "braidflow", "doctor"], 60),
        tests("op table on CUDA", max(1, cores // 2), "-m", "gpu", TABLE),
        tests("GPU tests and faults", max(1, cores // 4), "-m", "gpu", "--continue-on-collection-errors", *others),
        Part("digits demo", ["-c", DEMO], 120),
    ]
    if succeeds(OPENCL_GPU):
        together.append(tests("op table on OpenCL", max(1, cores // 4), "tests/backends/opencl/test_table.py"))
    else:
        notes.append("The op table did not run on OpenCL: pyopencl is missing, or finds no GPU.")
    yield together
    yield [Part("benchmarks", ["benchmarks/gpu.py"], 300)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=FOLDER, metavar="DIR", help="for the report and the whole logs")
    folder, deadline = parser.parse_args().output.resolve(), time.monotonic() + TOTAL_SECONDS
    if reason := missing_gpu():
        sys.exit(f"gpu-check needs an NVIDIA GPU and CuPy, and {sys.executable} has no GPU to use ({reason})")
    notes = []
    sys.exit(0 if check(stages(notes), folder, deadline, notes) else 1)


if __name__ == "__main__":
    main()
