"""Every reader either reads a damaged file or refuses it. FUZZ_CASES=5000 runs that many cases of each."""

import os

import pytest

from tests.fuzzing import harness

CASES = {
    "checkpoints.zip_format": 200,
    "checkpoints.older_format": 120,
    "checkpoints.safetensors": 150,
    "checkpoints.oneflow": 100,
    "checkpoints.sharded": 200,
    "typed_files.prototypes": 200,
    "typed_files.projects": 100,
    "typed_files.operator_cases": 150,
    "typed_files.settings": 300,
    "models.predictor": 80,
    "models.optimizer": 80,
}


@pytest.mark.parametrize("reader", CASES)
def test_a_damaged_file_is_read_or_refused(reader):
    counts, faults = harness.run(reader, 0, int(os.environ.get("FUZZ_CASES", CASES[reader])))
    assert not faults, "\n".join(f"case {number}: {fault}" for number, fault in faults.items())
    # Otherwise the cases would all fail at the reader's first check, or never reach one.
    assert counts["read"] and counts["refused"]
