"""An unpickler whose work is in proportion to its file.

A pickle can refer to one object any number of times, so a few bytes can describe a tuple with 2^60 leaves. Holding it
costs nothing. Hashing or copying it does, and hashing a deep one overflows the C stack.
"""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Iterable
from typing import Any

from braidflow.serialization.files import FormatError

MOST_KEY_DEPTH = 1000
# How many items may be hashed or copied: these, and some more for each byte that has been read.
FREE_ITEMS, ITEMS_PER_BYTE = 1 << 20, 8


class BoundedUnpickler(pickle._Unpickler):
    """The Python unpickler, whose steps can be checked one by one. A subclass needs its own copy of `dispatch`."""

    stack: list[Any]
    metastack: list[list[Any]]
    dispatch = dict(pickle._Unpickler.dispatch)

    def __init__(self, file: Any, **options: Any) -> None:
        super().__init__(file, **options)
        self._tell, self._start, self._spent = file.tell, file.tell(), 0

    def spend(self, items: int) -> None:
        self._spent += items
        if self._spent > FREE_ITEMS and self._spent > FREE_ITEMS + ITEMS_PER_BYTE * (self._tell() - self._start):
            raise FormatError(f"its pickle refers to the same objects so often that they expand to {self._spent} items")

    def check_keys(self, keys: Iterable[Any]) -> None:
        """Comes before they are hashed."""
        for _ in range(MOST_KEY_DEPTH):
            if not (nested := [each for each in keys if isinstance(each, (tuple, frozenset))]):
                return
            self.spend(sum(map(len, nested)))
            keys = itertools.chain.from_iterable(nested)
        raise FormatError(f"a key of a dict or a set is nested {MOST_KEY_DEPTH} or more deep")

    @classmethod
    def guard(cls, check: Callable[[Any], None], *opcodes: bytes) -> None:
        """Runs the check before each of these steps."""

        def guarded(step: Callable[[Any], None]) -> Callable[[Any], None]:
            def run(unpickler: Any) -> None:
                check(unpickler)
                step(unpickler)

            return run

        for (opcode,) in opcodes:
            cls.dispatch[opcode] = guarded(cls.dispatch[opcode])


BoundedUnpickler.guard(lambda self: self.check_keys(self.stack[-2:-1]), pickle.SETITEM)
BoundedUnpickler.guard(lambda self: self.check_keys(self.stack[::2]), pickle.SETITEMS, pickle.DICT)
BoundedUnpickler.guard(lambda self: self.check_keys(self.stack), pickle.ADDITEMS, pickle.FROZENSET)
