"""`braidflow launch` and `python -m braidflow.distributed.launch`: start a script's ranks, with torchrun's flags."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from braidflow.distributed import mpiexec
from braidflow.runtime import limits

SUMMARY = "run a script on several ranks, on this machine or a cluster"
# They tell torchrun's agents how to find and watch each other, which mpiexec does by itself.
_RENDEZVOUS = ("rdzv_backend", "rdzv_endpoint", "rdzv_id", "rdzv_conf", "monitor_interval", "start_method", "role")


def _count(text: str) -> int:
    if text in ("auto", "cpu"):
        return limits.usable_cores()
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a number of at least 1, but got {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def flag(name: str, **options: Any) -> None:
        parser.add_argument(*dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]), **options)

    # A script's own option, such as --n, must not be taken for the start of one of these.
    parser.allow_abbrev = False
    parser.add_argument("-n", type=_count, help="how many ranks in all")
    flag("hosts", default="", help="machines that ssh reaches, such as a,b or a:4,b:2")
    flag("nproc_per_node", type=_count, metavar="N", help="how many ranks on each machine; auto: one for each core")
    flag("nnodes", type=_count, metavar="N", help="how many machines, of --hosts or of the batch system's allocation")
    parser.add_argument("-m", "--module", action="store_true", help="run a module, like python -m")
    flag("no_python", action="store_true", help="run a program that is not a Python script")
    for name in ("node_rank", "max_restarts"):
        flag(name, type=int, default=0, help=argparse.SUPPRESS)
    for name in ("master_addr", "master_port", *_RENDEZVOUS):
        flag(name, help=argparse.SUPPRESS)
    for name in ("standalone", "use_env"):
        flag(name, action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="script.py args")


def _command(options: argparse.Namespace) -> list[str]:
    hosts = [host for host in options.hosts.split(",") if host]
    nodes = options.nnodes or len(hosts) or 1
    is_allocated = any(name in os.environ for name in ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"))
    if options.node_rank or (nodes != len(hosts) if hosts else nodes > 1 and not is_allocated):
        raise ValueError(f"run this once, on the first machine only, and name all {nodes} machines with --hosts")
    if options.max_restarts:
        raise ValueError("a failed job is not restarted, so --max_restarts must be 0")
    per_host = options.nproc_per_node
    if options.n and per_host and options.n != nodes * per_host:
        raise ValueError(f"-n {options.n} is not {per_host} ranks on each of {nodes} machines")
    if not (program := options.program[options.program[:1] == ["--"] :]):
        raise ValueError("name a script, as in: -n 2 script.py")
    if not (options.module or options.no_python or os.path.exists(program[0])):
        raise ValueError(f"there is no script {program[0]!r}")
    # Without -u, what a rank has printed is lost when another ends the job.
    python = [] if options.no_python else [sys.executable, "-u", *["-m"] * options.module]
    slots = sum(int(host.partition(":")[2] or per_host or 1) for host in hosts)
    count = options.n or slots or nodes * (per_host or 1)
    return mpiexec.command(count, [*python, *program], hosts, -(-count // nodes) if nodes > 1 else None)


def run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> NoReturn:
    """Replaces this process, so signals and the exit status are mpiexec's."""
    try:
        command = _command(options)
    except (ValueError, RuntimeError, ImportError, OSError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    given = {"MASTER_ADDR": options.master_addr, "MASTER_PORT": options.master_port}
    os.execve(command[0], command, os.environ | {name: value for name, value in given.items() if value})


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    parser = argparse.ArgumentParser(prog="python -m braidflow.distributed.launch", description=SUMMARY)
    add_arguments(parser)
    run(parser, parser.parse_args(arguments))


if __name__ == "__main__":
    main()
