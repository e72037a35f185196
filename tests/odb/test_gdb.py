"""odb's breakpoints in a real gdb, on the installed, optimised runtime."""

import os
import re
import subprocess
import sys

import pexpect
import pytest

ODB = [sys.executable, "-m", "braidflow", "odb"]
PROGRAM = """
import sys, braidflow as flow
with flow.profiler.record_function("mine %s"):
    x = flow.ones(1)
print("result", (x + x).item(), sys.argv[1:])
"""
SUBMITTED = [("mine %s", "normal"), ("ones", "normal"), ("add", "normal")]
SCHEDULED, RUN = ([("ones", role), ("add", role)] for role in ("scheduler", "worker"))


def stops(text):
    return re.findall(r"odb: range '(.*)' on the (\w+) thread", text)


@pytest.fixture
def script(tmp_path):
    path = tmp_path / "my script.py"
    path.write_text(PROGRAM)
    return str(path)


def drive(command, typed):
    return subprocess.run(command, input="\n".join(typed) + "\n", capture_output=True, text=True, timeout=120).stdout


@pytest.mark.parametrize(
    ("role", "expected"),
    [("normal", SUBMITTED), ("scheduler", SCHEDULED), ("worker", RUN), ("all", SUBMITTED + SCHEDULED + RUN)],
)
def test_each_command_stops_on_its_threads_only(script, role, expected):
    output = drive([*ODB, script, "--flag", "a $(b) c"], [f"odb-b-{role}", f"odb-b-{role}", "run", *["continue"] * 9])
    assert sorted(stops(output)) == sorted(expected)
    assert "result 2.0 ['--flag', 'a $(b) c']" in output


def test_the_file_can_be_sourced_and_deleting_disarms(script):
    path = subprocess.check_output([*ODB, "--script"], text=True).strip()
    show = "print (int) braidflow_odb_armed"
    typed = [f"source {path}", "odb-b-worker", "run", show, "delete 1", show, "continue"]
    output = drive(["gdb", "-quiet", "--args", sys.executable, script], typed)
    assert stops(output) == RUN[:1] and "(flow-worker)" in output
    assert re.findall(r"\$\d = (\d)", output) == ["1", "0"] and "result 2.0" in output


def test_the_interactive_way(tmp_path):
    environment = os.environ | {"TERM": "dumb", "PYTHON_BASIC_REPL": "1", "HOME": str(tmp_path)}
    with pexpect.spawn(
        ODB[0], ODB[1:], env=environment, encoding="utf-8", timeout=120, dimensions=(500, 200)
    ) as terminal:
        terminal.expect(">>> ")
        terminal.sendline("import braidflow as flow; x = flow.ones(1)")
        terminal.expect(">>> ")
        terminal.sendintr()
        terminal.expect(r"\(gdb\) ")
        terminal.sendline("odb-b-worker")
        terminal.expect(r"\(gdb\) ")
        terminal.sendline("continue")
        terminal.expect("Continuing")
        terminal.sendline("print(x + 1)")
        terminal.expect("odb: range 'add' on the worker thread")
        terminal.expect(r"\(gdb\) ")
        terminal.sendline("continue")
        terminal.expect_exact("tensor([2.])")


def test_a_missing_script_or_gdb_is_named(script):
    missing = subprocess.run([*ODB, "nowhere.py"], capture_output=True, text=True)
    assert missing.returncode == 1 and "no script 'nowhere.py'" in missing.stderr
    without = subprocess.run([*ODB, script], capture_output=True, text=True, env=os.environ | {"PATH": ""})
    assert without.returncode == 1 and "apt install gdb" in without.stderr
