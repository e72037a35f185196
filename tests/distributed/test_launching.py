"""Starting ranks: the launchers, `spawn`, the launchers' variables, and a cluster of two network namespaces."""

import json
import os
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from braidflow.cli import main
from braidflow.core import world
from braidflow.distributed import mpiexec
from braidflow.runtime import limits
from tests.distributed.ranks import run_job

LAUNCH = [sys.executable, "-m", "braidflow", "launch"]


def script(folder, source):
    (path := folder / "script.py").write_text(textwrap.dedent(source))
    return str(path)


@pytest.mark.parametrize(
    "launcher",
    [
        [*LAUNCH, "-n", "2"],
        [sys.executable, "-m", "braidflow.distributed.launch", "--standalone", "--nnodes=1", "--nproc-per-node", "2"],
    ],
)
def test_launchers_number_the_ranks_and_divide_the_cores(tmp_path, launcher):
    source = """
        import json, os, subprocess, sys
        facts = [os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")]
        import braidflow as flow
        flow.distributed.all_gather_object(found := [None] * 2, [*facts, flow.get_num_threads(), sys.argv[1:]])
        if flow.env.get_rank() == 0:
            # A fresh interpreter inherits the launcher's variables, and must not take itself for the rank.
            child = subprocess.run([sys.executable, "-c", "import braidflow as f; f.comm.barrier()"], stderr=-1)
            assert b"only rank 0's own process" in child.stderr
            print(json.dumps(found))
    """
    arguments = ["-n", "a b", "$HOME", "--hosts", "--n"]
    result = run_job([*launcher, script(tmp_path, source), *arguments], BRAIDFLOW_NUM_THREADS="")
    threads = max(limits.usable_cores() // 2, 1)
    assert json.loads(result.stdout) == [[rank, rank, "2", threads, arguments] for rank in "01"]
    assert not result.stderr and not result.survivors


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("-n 2", "name a script"),
        ("-n 2 missing.py", "no script 'missing.py'"),
        ("-n 0 x.py", "at least 1"),
        ("-n 3 --nproc_per_node 2 x.py", "-n 3 is not 2 ranks"),
        ("--nnodes 2 --node_rank 1 x.py", "first machine only"),
        ("--max_restarts 3 x.py", "not restarted"),
    ],
)
def test_bad_command_lines(arguments, words, capsys):
    with pytest.raises(SystemExit):
        main(["launch", *arguments.split()])
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("quota", "on_machine", "on_cores", "expected"),
    [("max", 4, 4, 4), ("max", 4, 1, 16), ("800000", 4, 1, 2), ("max", 32, 32, 0)],
)
def test_a_ranks_share_of_sixteen_cores(quota, on_machine, on_cores, expected, tmp_path, monkeypatch):
    for name, text in (("proc/self/cgroup", "0::/"), ("sys/fs/cgroup/cpu.max", f"{quota} 100000")):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setattr(limits, "_ranks_on_machine", on_machine)
    monkeypatch.setattr(limits, "_ranks_on_cores", on_cores)
    assert limits.own_cores(tmp_path) == expected


def test_ranks_are_divided_among_hosts():
    assert "a:3,b:2" in mpiexec.command(5, ["true"], ["a", "b"])
    assert "a:1,b:4" in mpiexec.command(5, ["true"], ["a:1", "b:4"])


@pytest.mark.parametrize(
    "variables",
    [
        "PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=4 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2",
        "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=4",
        "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1 SLURM_STEP_NUM_NODES=2",
    ],
)
def test_launchers_variables(variables, monkeypatch):
    for assignment in variables.split():
        monkeypatch.setenv(*assignment.split("="))
    found = runpy.run_path(world.__file__)
    assert [found[name] for name in ("_rank", "_size", "_local_rank", "_node_count")] == [5, 8, 1, 2]


@pytest.mark.parametrize(
    ("before", "variables", "words"),
    [
        ("", {"WORLD_SIZE": "4"}, "WORLD_SIZE is 4, but for MPI this is rank 0 of 1"),
        ("", {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}, "rank 1 of 2, but for MPI it is rank 0 of 1"),
        ("sys.modules['mpi4py'] = None", {"PMI_RANK": "0", "PMI_SIZE": "2"}, "pip install 'braidflow[dist]'"),
    ],
)
def test_ranks_never_train_alone_in_silence(before, variables, words):
    result = run_job([sys.executable, "-c", f"import sys\n{before}\nimport braidflow"], check=False, **variables)
    assert result.returncode != 0 and words in result.stderr


def test_spawn(tmp_path):
    source = """
        import sys
        import braidflow as flow
        import braidflow.multiprocessing as mp

        def work(rank, start, queue):
            flow.distributed.init_process_group("gloo", rank=rank, world_size=2)
            flow.distributed.all_reduce(total := start + rank)
            queue.put((rank, total.tolist()))

        def fail(rank):
            assert rank == 0, "not this one"
            flow.distributed.barrier()

        if __name__ == "__main__":
            queue = mp.get_context("spawn").Queue()
            mp.spawn(work, (flow.tensor([10]), queue), nprocs=2)
            assert sorted(queue.get(timeout=20) for _ in range(2)) == [(0, [21]), (1, [21])]
            try:
                mp.spawn(fail, nprocs=2)
            except mp.ProcessRaisedException as error:
                print(error.error_index, "not this one" in str(error), "mpi4py" in sys.modules)
    """
    result = run_job([sys.executable, script(tmp_path, source)])
    assert result.stdout == "1 True False\n" and not result.survivors


# It runs in a network namespace of its own, which is the first machine. A sleeping process holds the second.
CLUSTER = """
set -e
mount -t sysfs sysfs /sys
unshare --net --mount --uts sh -c 'mount -t sysfs sysfs /sys; touch "$FOLDER/ready"; exec sleep 600' >&- 2>&- &
export SECOND=$!
trap 'kill $SECOND' EXIT
until [ -e "$FOLDER/ready" ]; do sleep 0.05; done
ip link add wire type veth peer name wire netns $SECOND
up='ip link set lo up; ip address add 192.0.2.$0/24 dev wire; ip link set wire up'
sh -ec "$up" 1
nsenter -t $SECOND --net sh -ec "$up" 2
# The kernel takes up to a second to mark a link as running, and until then MPI passes it over.
running='until ip link show wire | grep -q "state UP"; do sleep 0.05; done'
sh -c "$running"
nsenter -t $SECOND --net sh -c "$running"
"$@"
cat /sys/class/net/wire/statistics/[rt]x_bytes
"""
# It stands in for ssh, whose first argument is the host.
REMOTE_SHELL = """#!/bin/sh
[ "$1" = 192.0.2.2 ] && enter="nsenter -t $SECOND --net --mount --uts --wd=$PWD"
shift
exec $enter sh -c "$*"
"""


def test_two_machines_over_tcp(tmp_path):
    isolated = ["unshare", *["--map-root-user"] * (os.getuid() != 0), "--net", "--mount"]
    if subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make network namespaces")
    source = """
        import os
        import braidflow as flow
        flow.distributed.all_gather_object(networks := [None] * 2, os.readlink("/proc/self/ns/net"))
        assert networks[0] != networks[1] and (flow.env.get_node_size(), flow.env.get_local_rank()) == (2, 0)
        flow.comm.all_reduce(total := flow.arange(1e6) * (flow.env.get_rank() + 1))
        assert flow.equal(total, flow.arange(1e6) * 3)
    """
    (shell := Path(tmp_path, "remote")).write_text(REMOTE_SHELL)
    shell.chmod(0o755)
    job = [*LAUNCH, "-n", "2", "--hosts", "192.0.2.1,192.0.2.2", script(tmp_path, source)]
    variables = {"HYDRA_LAUNCHER": "rsh", "HYDRA_LAUNCHER_EXEC": str(shell), "HYDRA_IFACE": "wire"}
    variables |= {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "wire", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "wire"}
    result = run_job([*isolated, "sh", "-c", CLUSTER, "cluster", *job], timeout=90, FOLDER=str(tmp_path), **variables)
    received, sent = map(int, result.stdout.split()[-2:])
    assert min(received, sent) >= 4_000_000
