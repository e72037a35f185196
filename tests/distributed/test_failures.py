"""However a rank is lost, the job ends with its name and leaves no process. These use plain mpiexec."""

import os
import re
import signal
import sys
import threading
import time

import pytest

import braidflow as flow
import braidflow.distributed as dist
from braidflow.distributed import mpiexec
from braidflow.runtime import communicator
from tests.distributed.ranks import program_of, run_job


def failure_of(program, count=2, **environment):
    """The time-out is far below the deadline of a collective, so no test passes by that."""
    command = [mpiexec.installation().mpiexec, "-n", str(count), *program]
    result = run_job(command, timeout=120, check=False, **environment)
    assert result.returncode != 0 and not result.survivors and "went on" not in result.stdout, result
    return result.stderr


def lose_rank_one(how):
    dist.all_reduce(tensor := flow.ones(3))
    tensor.tolist()
    # Its worker must not outlive the job, nor hide the rank's death.
    next(_batches := iter(flow.utils.data.DataLoader(range(100), num_workers=1)))
    if dist.get_rank() == 1:
        exec(how)
    dist.all_reduce(tensor)
    print("went on", tensor.tolist())


def kill(number):
    os.kill(os.getpid(), number)


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("1 / 0", "rank 1 raised ZeroDivisionError"),
        ("sys.exit(0)", r"rank 1 exited while rank 0 waits in all_reduce\(shape=\(3,\).*test_failures.py', line"),
        ("kill(signal.SIGKILL)", "rank 1 ended without warning"),
        ("os._exit(0)", "rank 1 ended without warning"),
    ],
)
def test_a_lost_rank_ends_the_job(how, words):
    errors = failure_of(program_of(lose_rank_one, how))
    assert re.search(words, errors) and "rank 0 ended" not in errors, errors


def test_a_rank_that_exits_before_the_import():
    errors = failure_of([sys.executable, "-c", "import os\nif os.environ['PMI_RANK'] == '0': import braidflow"])
    assert "rank 1 exited before importing braidflow" in errors


def stall():
    dist.barrier()
    os.environ["BRAIDFLOW_COLLECTIVE_TIMEOUT"] = "2"
    if dist.get_rank() == 1:
        time.sleep(600)
    dist.barrier()
    print("went on")


def test_a_time_out_names_the_absent_ranks():
    errors = failure_of(program_of(stall), 3)
    assert "barrier timed out after 2 s: rank 1 did not come" in errors and "rank 1: is in no collective" in errors
    assert re.search(r"ranks 0, 2: waits in barrier\(\) at '.*test_failures.py', line", errors)


def disagree_unread():
    dist.all_reduce(flow.ones(1 + dist.get_rank()))


def test_a_disagreement_that_nobody_reads_fails_the_job():
    assert re.search(r"rank 0: all_reduce\(shape=\(1,\).*\n  rank 1: ", failure_of(program_of(disagree_unread)))


def fail_in_the_midst():
    def work(channel):
        channel.all_reduce(*[array if dist.get_rank() == 0 else 1 / 0] * 2)

    array = flow.ones(3).numpy()
    communicator.submit("fragile", [0, 1], "", work)
    time.sleep(600)


def test_a_rank_that_fails_after_the_handshake():
    assert re.search("rank 1 failed in the midst of fragile.*ZeroDivision", failure_of(program_of(fail_in_the_midst)))


def interrupt():
    if dist.get_rank() == 1:
        time.sleep(600)
    # mpiexec's shell may have been started with the signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, kill, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        communicator.share("waiting", [0, 1], None)
    threading.Timer(0.3, kill, [signal.SIGINT]).start()
    dist.barrier()


def test_waits_answer_ctrl_c():
    errors = failure_of(program_of(interrupt))
    assert "rank 0 raised KeyboardInterrupt" in errors and "dist.barrier()" in errors
