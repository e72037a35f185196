"""Writes the reference of the API and the commands as Markdown, from the names that write_api.py finds public."""

import contextlib
import functools
import html
import inspect
import io
import re

from braidflow import cli
from tools import write_api

COMMANDS = "reference/commands.md"
# These have a page each.
OWNERS = ["braidflow", "braidflow.Tensor", *(f"braidflow.{name}" for name in write_api.MODULES)]
NOTE = (
    "A name that PyTorch has means what it does there, so most have only a signature here. "
    "[Compatibility](../compatibility.md) lists the differences."
)


def _short(name):
    return name.replace("braidflow", "flow", 1)


def _docstring(value):
    """It is plain text, but for its backticks and indented examples."""
    value = value.func if isinstance(value, functools.partial) else value
    if not (callable(value) or inspect.ismodule(value) or isinstance(value, property)):
        return ""
    text = inspect.cleandoc(value.__doc__ or "")
    # Python's own, for named tuples and partial functions, and nanobind's signatures.
    if re.match(r"[\w.]+\(.*\)( -|$)|\(self\)", text):
        return ""
    parts = re.split(r"(`[^`]*`|(?<=\n\n)(?:    .*\n?)+)", text)
    parts[::2] = [re.sub(r"[*_\[\]]", r"\\\g<0>", html.escape(each, False)) for each in parts[::2]]
    return re.sub(r"docs/([\w-]+\.md)", r"[\1](../\1)", "".join(parts))


def _entry(name, description, is_member):
    (owner, _, last), (signature, _, bases) = name.rpartition("."), description.partition(" < ")
    prefix = owner.rpartition(".")[2] if is_member else _short(owner)
    is_method = is_member and not isinstance(
        inspect.getattr_static(write_api.resolve(owner), last), staticmethod | classmethod
    )
    if signature.startswith("class "):
        prefix, signature = f"class {prefix}", signature.removeprefix("class ")
        signature = re.sub(r"^\(self\b(, /)?(, )?", "(", signature)
    elif is_method:
        signature = re.sub(r"^\(\w+(, /)?(, )?", "(", signature)
    rest = "" if signature == "value" else html.escape(signature)
    classes = "signature member" if is_member and owner not in OWNERS else "signature"
    yield f'<p class="{classes}"><code>{prefix}.<b>{last.replace("_", "&#95;")}</b>{rest}</code></p>'
    if bases:
        yield f"Extends `{_short(bases.split()[0])}`."
    yield _docstring(write_api.resolve(name))


def _page(owner, children):
    yield f"# {_short(owner)}"
    yield _docstring(write_api.resolve(owner))
    if owner in ("braidflow", "braidflow.Tensor", "braidflow.nn", "braidflow.nn.functional"):
        yield NOTE
    for name, description in children[owner]:
        yield "## " + name.rpartition(".")[2].replace("_", r"\_")
        if name in OWNERS:
            yield f"See [{_short(name)}]({_short(name)}.md)."
            continue
        yield from _entry(name, description, owner == "braidflow.Tensor")
        for member in children.get(name, ()):
            yield from _entry(*member, True)


def _command(words):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        cli.main([*words[1:], "--help"])
    return f"## {' '.join(words)}\n\n```text\n{printed.getvalue()}```"


def pages():
    """By path, each page's title and text."""
    public, children = write_api.present(), {}
    for name in sorted(public, key=str.lower):
        owner, _, last = name.rpartition(".")
        if not last.startswith("_") and (last != "extra_repr" or owner == "braidflow.nn.Module"):
            children.setdefault(owner, []).append((name, public[name]))
    commands = [_command(name.split("/")) for name, description in public.items() if description == "command"]
    return {COMMANDS: ("Commands", "\n\n".join(["# Commands", *commands]))} | {
        f"reference/{_short(owner)}.md": (_short(owner), "\n\n".join(filter(None, _page(owner, children))))
        for owner in OWNERS
    }
