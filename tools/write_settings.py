"""Writes docs/settings.md from the declarations in `braidflow.core.settings`."""

from __future__ import annotations

from pathlib import Path

from braidflow.core.settings import SETTINGS

PAGE = Path(__file__).parents[1] / "docs" / "settings.md"


def page() -> str:
    rows = (
        f"| {'<br>'.join(f'`{name}`' for name in each.names)} | {each.meaning} | {each.accepted} | {each.default} |\n"
        for each in SETTINGS
    )
    return (
        "<!-- Written by tools/write_settings.py. -->\n# Settings\n\n"
        "Set these environment variables before `import braidflow`. A bad value is an error that lists the good ones.\n"
        "Where a setting has two names, the first wins. None of the `VM` settings changes any result.\n\n"
        "| Variable | Meaning | Values | Default |\n|---|---|---|---|\n" + "".join(rows)
    )


if __name__ == "__main__":
    PAGE.write_text(page())
