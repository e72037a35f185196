"""Runs a page's blocks in a folder, as a reader would."""

import contextlib
import io
import os
import re
import shlex
import site
import sys
import venv
import warnings
from pathlib import Path

import braidflow as flow
from tests.distributed.ranks import run_job
from tests.docs.inputs import INPUTS
from tests.docs.pages import PYTHON, ROOT, SHELL, assert_shows, blocks_of, commands_of, read


def _execute(code, scope, shown):
    """Prints an error, if the page shows one of its type."""
    try:
        exec(code, scope)
    except Exception as error:
        if f"{type(error).__name__}: " not in (shown or ""):
            raise
        print(f"{type(error).__name__}: {error}")


def run_python(page, folder):
    """Call this in a new process. At the prompt, a statement's line number is its place in the page's sessions."""
    blocks, statements = blocks_of(read(page)), 0
    os.chdir(folder)
    scope = {"__name__": "__main__"} | (INPUTS.get(page, dict)() or {})
    warnings.showwarning = lambda message, category, *rest: print(f"{category.__name__}: {message}")
    for block in blocks:
        if block.language not in PYTHON or block.file:
            continue
        shown = block.code if block.language == "pycon" else block.output
        print(where := f"{page}:{block.line}", flush=True)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            if block.language == "python":
                _execute(compile(block.code, "example.py", "exec"), scope, shown)
            else:
                for statement in re.findall(r"^>>> (.*(?:\n\.\.\. .*)*)", block.code, re.MULTILINE):
                    print(">>>", statement)
                    source = "\n" * statements + statement.replace("\n... ", "\n") + "\n"
                    _execute(compile(source, "<stdin>", "single"), scope, shown)
                    statements += 1
        if shown is not None:
            assert_shows(shown, printed.getvalue(), where)


def _shell_start(environment):
    """The environment sees the packages that this process does, and installs only into itself."""
    venv.create(environment, symlinks=True)
    (packages,) = environment.glob("lib/*/site-packages")
    folders = [each for each in sys.path if each.endswith("site-packages")]
    hooks = [f"import site; site.addsitedir({each!r})" for each in site.getsitepackages()]
    (packages / "outer.pth").write_text("\n".join([str(Path(flow.__file__).parents[1]), *folders, *hooks]))
    return f"""
        unset PYTHONPATH BRAIDFLOW_CUSTOM_OP_PATH
        PATH={shlex.quote(str(environment))}/bin:$PATH
        braidflow() {{ python -m braidflow "$@"; }}
        pip() {{ python -m pip "$@"; }}
    """


def run_shell(page, folder):
    start, current, marks = _shell_start(folder / ".venv"), folder, {}
    (folder / "examples").symlink_to(ROOT / "examples")
    for block in blocks_of(read(page)):
        where = f"{page}:{block.line}"
        if block.file:
            code = block.code
            if block.language in PYTHON:
                marks[where] = folder / f"ran-{block.line}"
                code += f"open({str(marks[where])!r}, 'w').close()\n"
            (current / block.file).write_text(code)
        elif block.language in SHELL and not block.is_excused:
            for command, shown in commands_of(block):
                if command.startswith("cd "):
                    current = (current / command[3:]).resolve()
                    continue
                done = run_job(["bash", "-c", f"{start}\ncd {shlex.quote(str(current))}\n{command}"], 600, False)
                printed = done.stdout + done.stderr
                assert done.returncode == ("# fails" in command), f"{where}: {command}\n{printed}"
                assert "Traceback" not in printed, f"{where}: {command}\n{printed}"
                if shown is not None:
                    assert_shows(shown, done.stdout, where)
    idle = [where for where, mark in marks.items() if not mark.exists()]
    assert not idle, f"nothing runs the file at {idle}"
