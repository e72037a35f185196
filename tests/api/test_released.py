"""A program that was written against a release keeps working."""

import pytest

from tests.support import run_program
from tools import write_api


def test_the_released_interface_holds_and_all_of_it_is_recorded():
    """In a child, since other tests add operators and methods."""
    child = run_program(
        """
        from tools.write_api import breaks, present, released
        record, now = released(), present()
        for line in breaks(record, now):
            print(line)
        for name in now:
            if record.get(name) != now[name]:
                print(name, "is new or has grown; run `make stubs`")
        print(len(record) > 3000)
        """,
        timeout=300,
    )
    assert child.stdout == "True\n", child.stdout + child.stderr


@pytest.mark.parametrize(
    "old, new, holds",
    [
        ("(a, b=1)", "(a, b=1, c=2, *, d=3)", True),
        ("(a, *, b=1)", "(a, b=1)", True),
        ("(a, b)", "(a, b=1)", True),
        ("(a, /)", "(other)", True),
        ("(a, b=1)", "(a, b=2)", False),
        ("(a, b=1)", "(a, b)", False),
        ("(a, b=1)", "(a, *, b=1)", False),
        ("(a, b=1)", "(a, c=0, b=1)", False),
        ("(a)", "(other)", False),
        ("(a)", "(a, /)", False),
        ("(a)", "(a, *, b)", False),
        ("(a, *, b=1)", "(a)", False),
        ("(*sizes)", "(first=0, *sizes)", False),
        ("(a, **options)", "(a)", False),
    ],
)
def test_which_changes_of_a_signature_are_breaks(old, new, holds):
    assert (write_api.signature_break(old, new) is None) == holds


def test_losses_are_noticed():
    record = {
        "braidflow.nothing": "value",
        "braidflow.Tensor.nothing": "(self)",
        "braidflow.pi": "(x)",
        "braidflow.nn.Identity": "class (self) < braidflow.Tensor",
        "braidflow/doctor/--nothing": "flag",
    }
    assert [line.split(":")[0] for line in write_api.breaks(record, {})] == list(record)
