"""An operator's cases as files. A case's folder has arguments.json, and .npy files in input, golden and output."""

from __future__ import annotations

import ast
import contextlib
import hashlib
import io
import json
import reprlib
from pathlib import Path
from typing import Any

import numpy as np

from braidflow.core import dtypes
from braidflow.opkit.operator import Operator
from braidflow.opkit.testing.cases import Arrays, Case, converted, named
from braidflow.opkit.testing.problems import Problem, source_files

_ARGUMENTS = "arguments.json"
_RECORD = "record.json"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise Problem(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise Problem(f"{path} must hold a JSON object, but has {type(content).__name__}")
    return content


def _read_array(path: Path) -> np.ndarray:
    if not path.exists():
        raise Problem(f"{path} is missing; --step {'run' if path.parent.name == 'output' else 'generate'} writes it")
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    # A damaged header raises errors of many types.
    except Exception as error:
        raise Problem(f"{path} is not a whole .npy file of numbers: {error}") from None


def _described(value: Any) -> Any:
    """A tensor's entry in arguments.json is its dtype's name."""
    return [*map(_described, value)] if isinstance(value, list) else value if value is None else value.dtype.name


class Folder:
    """Its record has the digests of the files that it wrote, and for each run the digest of what went into it."""

    def __init__(self, root: Path, operator: Operator) -> None:
        self.path, self._operator = root / operator.signature.op, operator
        path = self.path / _RECORD
        record: Any = _read_json(path) if path.exists() else {"files": {}, "runs": {}, "complete": True}
        if [type(record.get(key)) for key in ("files", "runs", "complete")] != [dict, dict, bool] or any(
            Path(name).is_absolute() or ".." in Path(name).parts for name in record["files"]
        ):
            raise Problem(f"{path} is not a record of `braidflow op test`; move it away, or choose another --data")
        self._files, self._runs, self._complete = record["files"], record["runs"], record["complete"]

    def _save(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        record = {"complete": self._complete, "runs": self._runs, "files": self._files}
        (self.path / _RECORD).write_text(json.dumps(record, indent=1) + "\n")

    def _check_own(self, name: str, *allowed: str) -> None:
        path = self.path / name
        if path.exists() and _digest(path.read_bytes()) not in (self._files.get(name), *allowed):
            raise Problem(
                f"{path} is not what this command wrote, so it is kept; move it away, or choose another --data"
            )

    def _write(self, name: str, content: bytes) -> None:
        path, digest = self.path / name, _digest(content)
        self._check_own(name, digest)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        self._files[name] = digest
        self._save()

    def _write_arrays(self, folder: str, arrays: Arrays) -> None:
        for name, array in arrays.items():
            content = io.BytesIO()
            # The format has no bfloat16, and float32 holds it exactly.
            np.save(content, array.astype(np.float32) if array.dtype.name == "bfloat16" else array, allow_pickle=False)
            self._write(f"{folder}/{name}.npy", content.getvalue())

    def begin(self) -> None:
        """Removes the files of earlier cases, unless one of them has been replaced."""
        for name in self._files:
            self._check_own(name)
        earlier = list(self._files)
        for name in earlier:
            (self.path / name).unlink(missing_ok=True)
        for parent in sorted({each for name in earlier for each in Path(name).parents[:-1]}, reverse=True):
            # One that holds anything else stays.
            with contextlib.suppress(OSError):
                (self.path / parent).rmdir()
        self._files, self._runs, self._complete = {}, {}, False
        self._save()

    def finish(self) -> None:
        self._complete = True
        self._save()

    def names(self) -> list[str]:
        """The cases that were generated, and those that the user has added."""
        added = sorted(path.parent.name for path in self.path.glob(f"*/{_ARGUMENTS}"))
        names = list(dict.fromkeys([*(name.partition("/")[0] for name in self._files), *added]))
        if not names or not self._complete:
            raise Problem(f"{self.path} has no complete set of cases; --step generate writes one")
        return names

    def _input_arrays(self, case: Case) -> Arrays:
        inputs = named(self._operator.signature.inputs, case.inputs)
        return {name: each for name, each in inputs.items() if isinstance(each, np.ndarray)}

    def _arguments(self, case: Case) -> bytes:
        signature, values = self._operator.signature, dict(case.arguments)
        values |= {each.name: _described(values[each.name]) for each in signature.inputs if not each.is_number}
        for name in (each.name for each in signature.attributes if each.type == "object"):
            values[name] = repr(values[name])
            try:
                ast.literal_eval(values[name])
            except (ValueError, SyntaxError):
                raise Problem(f"{name}={values[name]} is no Python literal, so no file holds it; omit --data") from None
        return json.dumps(values, indent=1, default=lambda number: number.item()).encode() + b"\n"

    def write_case(self, name: str, case: Case, golden: Arrays) -> None:
        self._write(f"{name}/{_ARGUMENTS}", self._arguments(case))
        self._write_arrays(f"{name}/input", self._input_arrays(case))
        self._write_arrays(f"{name}/golden", golden)

    def read_case(self, name: str) -> Case:
        signature, path = self._operator.signature, self.path / name / _ARGUMENTS
        values = _read_json(path)

        def array(stem: str, entry: Any) -> Any:
            if not isinstance(entry, str) or entry not in dtypes.BY_NAME:
                raise Problem(
                    f"{path}: {stem} must be one of {', '.join(dtypes.BY_NAME)}, but is {reprlib.repr(entry)}"
                )
            file = path.parent / "input" / f"{stem}.npy"
            return converted(_read_array(file), dtypes.BY_NAME[entry], str(file))

        for each in signature.inputs:
            if each.is_number or (entry := values.get(each.name)) is None:
                continue
            if isinstance(entry, list):
                values[each.name] = [array(f"{each.name}.{at}", item) for at, item in enumerate(entry)]
            else:
                values[each.name] = array(each.name, entry)
        try:
            objects = [each.name for each in signature.attributes if each.type == "object" and each.name in values]
            return Case(self._operator, values | {each: ast.literal_eval(values[each]) for each in objects})
        # Python's parser reports deep nesting as either of the last two.
        except (Problem, ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
            raise Problem(f"the operator refuses the arguments in {path.parent}:\n{error}") from None

    def _origin(self, case: Case) -> str:
        sources = filter(Path.is_file, map(Path, source_files(self._operator)))
        parts = [self._arguments(case), *map(Path.read_bytes, sources)]
        parts += [repr(each.shape).encode() + each.tobytes() for each in self._input_arrays(case).values()]
        return _digest("".join(map(_digest, parts)).encode())

    def forget_runs(self) -> None:
        self._runs = {}
        self._save()

    def write_outputs(self, name: str, case: Case, outputs: Arrays) -> None:
        self._write_arrays(f"{name}/output", outputs)
        self._runs[name] = self._origin(case)
        self._save()

    def read_results(self, name: str, case: Case, kind: str) -> Arrays:
        """`kind` is "golden" or "output"."""
        if kind == "output" and self._runs.get(name) != self._origin(case):
            why = "the inputs or the operator changed after the run" if name in self._runs else "no run has succeeded"
            raise Problem(f"{self.path / name / kind} is stale or missing: {why}; use --step run")
        paths = {each: self.path / name / kind / f"{each}.npy" for each in case.outputs}
        return {each: case.checked(each, _read_array(path), str(path)) for each, path in paths.items()}
