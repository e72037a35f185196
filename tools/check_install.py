"""Installs braidflow as its users do, into empty environments outside the checkout, and tries it there.

By default it checks the archives and the installed wheel, on this Python. With --python it checks every part on each
of those interpreters, of which the first should be the oldest. It needs a package index, and PoCL for the extras.
"""

import argparse
import email
import os
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from functools import cached_property
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
MOST_BYTES = 300_000_000
ARCHIVED = ["src", "native", "docs", "examples", "CMakeLists.txt", "pyproject.toml", "README.md", "LICENSE"]
# These name functions of installed_features.py.
FEATURES = ["train", "graph", "guards", "workers", "checkpoints", "run", "doctor", "odb", "opkit"]
EXTRAS = ["onnx", "tensorboard", "opencl", "dist", "cuda", "demo"]
# Nothing may lead an environment back to the checkout.
VARIABLES = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "BRAIDFLOW_", "MAKE"))}
# auditwheel looks for patchelf on the PATH.
WITH_TOOLS = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def run(*command, folder=ROOT, **variables):
    words = list(map(str, command))
    done = subprocess.run(words, cwd=folder, env=VARIABLES | variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def compare(archive, held, wanted):
    if held != wanted:
        sys.exit(f"{archive.name} lacks {sorted(wanted - held)}, and should not hold {sorted(held - wanted)}")


class Environment:
    def __init__(self, python, scratch):
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        self.programs = self.folder / "bin"
        self._kernels = scratch / "kernels"
        run(python, "-m", "venv", self.folder)

    def run(self, *command, compiler=False, folder=None, **variables):
        """Without `compiler`, the PATH holds only the environment's own programs."""
        path = os.pathsep.join([str(self.programs), *[os.environ["PATH"]] * compiler])
        return run(*command, folder=folder or tempfile.mkdtemp(dir=self.folder), PATH=path, **variables)

    def install(self, *requirements, compiler=False):
        self.run("pip", "install", *["--only-binary=:all:"] * (not compiler), *requirements, compiler=compiler)

    def use(self, *features, compiler=False):
        script = ROOT / "tools" / "installed_features.py"
        self.run("python", script, *features, compiler=compiler, BRAIDFLOW_CACHE_DIR=str(self._kernels))
        return ", ".join(features)

    def size(self):
        return sum(path.lstat().st_size for path in self.folder.rglob("*"))


def build_source_archive(scratch):
    run(sys.executable, "-m", "build", "--sdist", "--outdir", scratch, ROOT)
    (archive,) = scratch.glob("*.tar.gz")
    with tarfile.open(archive) as opened:
        held = {member.name.partition("/")[2] for member in opened if member.isfile()}
    compare(archive, held, {"PKG-INFO", *run("git", "ls-files", *ARCHIVED).splitlines()})
    return archive


class Checks:
    """Each part yields what it has found to work on one Python, or exits."""

    def __init__(self, python, source_archive, scratch):
        self.python, self.source_archive, self.scratch = python, source_archive, scratch
        self.version = run(python, "--version").strip()

    def _environment(self):
        return Environment(self.python, self.scratch)

    @cached_property
    def _base(self):
        return self._environment()

    @cached_property
    def _wheel(self):
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        self._base.run("pip", "wheel", "--no-deps", "--no-cache-dir", "-w", folder, self.source_archive, compiler=True)
        run("auditwheel", "repair", "-w", folder, *folder.glob("*.whl"), PATH=WITH_TOOLS)
        (wheel,) = folder.glob("*manylinux*.whl")
        return wheel

    def wheel(self):
        with zipfile.ZipFile(self._wheel) as opened:
            files = {name for name in opened.namelist() if not name.endswith("/")}
        records = "-".join(self._wheel.name.split("-")[:2]) + ".dist-info/"
        suffix = run(self.python, "-c", "import sysconfig; print(sysconfig.get_config_var('EXT_SUFFIX'))").strip()
        wanted = {*run("git", "ls-files", folder=ROOT / "src").splitlines(), f"braidflow/_native{suffix}"}
        wanted |= {records + name for name in ("METADATA", "RECORD", "WHEEL", "entry_points.txt", "licenses/LICENSE")}
        compare(self._wheel, files, wanted)
        yield f"{self._wheel.name}, {self._wheel.stat().st_size / 1e6:.1f} MB"
        self._base.install(self._wheel)
        if (size := self._base.size()) > MOST_BYTES:
            sys.exit(f"the base install takes {size:,} bytes, and may take {MOST_BYTES:,}")
        yield f"the environment takes {size / 1e6:.0f} MB, pip included"
        yield self._base.use("train", "missing_extras")

    def features(self):
        self._base.install(self._wheel)
        yield self._base.use(*FEATURES)

    def source(self):
        environment = self._environment()
        environment.install(self.source_archive, compiler=True)
        yield environment.use("train")

    def git(self):
        environment = self._environment()
        environment.install(f"git+{ROOT.as_uri()}@{run('git', 'rev-parse', 'HEAD').strip()}", compiler=True)
        yield environment.use("train")

    def extras(self):
        for extra in EXTRAS:
            if extra == "cuda" and self.version.startswith("Python 3.15"):
                yield "not cuda, whose packages have no wheels for this Python"
                continue
            environment = self._environment()
            environment.install("--no-compile", f"{self._wheel}[{extra}]")
            # PoCL calls the system's linker.
            yield environment.use(extra, compiler=extra == "opencl")

    def lowest(self):
        with zipfile.ZipFile(self._wheel) as opened:
            (name,) = [name for name in opened.namelist() if name.endswith("/METADATA")]
            requirements = map(Requirement, email.message_from_bytes(opened.read(name)).get_all("Requires-Dist"))
        pins = [
            f"{each.name}=={bound.version}"
            for each in requirements
            for bound in each.specifier
            if bound.operator == ">=" and "extra" not in str(each.marker)
        ]
        environment = self._environment()
        environment.install("--no-compile", self._wheel, *pins)
        yield f"{' '.join(pins)}: {environment.use(*FEATURES)}"

    def readme(self):
        clone, home = (tempfile.mkdtemp(dir=self.scratch) for _ in range(2))
        run("git", "clone", ROOT, clone)
        environment = self._environment()
        for command in (["pip", "install", "."], ["braidflow", "doctor"], ["make", "demo"]):
            environment.run(*command, compiler=True, folder=clone, HOME=home, XDG_CACHE_HOME=f"{home}/.cache")
            yield " ".join(command)


def main():
    every, first_only = ["wheel", "features", "source", "git", "extras"], ["lowest", "readme"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", nargs="+", type=os.path.abspath, metavar="PATH")
    parser.add_argument("--parts", nargs="+", choices=every + first_only, help="git and readme use the last commit")
    options = parser.parse_args()
    parts = options.parts or (every + first_only if options.python else ["wheel"])
    with tempfile.TemporaryDirectory() as scratch:
        source_archive = build_source_archive(Path(scratch))
        print(f"{source_archive.name}, {source_archive.stat().st_size / 1e6:.1f} MB", flush=True)
        for python in options.python or [sys.executable]:
            checks = Checks(python, source_archive, Path(scratch))
            for part in parts:
                for finding in getattr(checks, part)():
                    print(f"{checks.version}, {part}: {finding}", flush=True)
            parts = [part for part in parts if part not in first_only]


if __name__ == "__main__":
    main()
