"""The `braidflow` command."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from braidflow.core import settings
from braidflow.version import __version__


def _environment_help() -> str:
    declared = [each for each in vars(settings).values() if isinstance(each, settings.Setting)]
    return "environment variables:\n" + "\n".join(
        f"  {each.name:24}{each.meaning}: {each.accepted}" for each in declared
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="braidflow",
        description="PyTorch's API on kernels generated for your processor. Start with `import braidflow as flow`.",
        epilog=_environment_help(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"braidflow {__version__}")
    parser.parse_args(arguments)
    parser.print_help()
