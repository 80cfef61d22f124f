"""Where two JSON values first differ, in words that are safe to print."""

import math
from collections.abc import Collection, Iterator
from itertools import takewhile
from typing import NamedTuple

_SHOWN = 60  # characters of a value
_LEAD = 15  # characters before the first that differs


class Difference(NamedTuple):
    path: tuple[str | int, ...]
    left: object
    right: object

    def describe(self, left_is: str, right_is: str) -> str:
        """Such as "`text` differs: the file has 'a', and the tokens give 'b'." """
        name = "".join(
            f".{step}" if isinstance(step, str) and step.isidentifier() else f"[{step!r}]"
            for step in self.path
        )
        left, right, where = self.left, self.right, ""
        if isinstance(left, str) and isinstance(right, str) and max(len(left), len(right)) > _SHOWN:
            same = sum(1 for _ in takewhile(bool, map(str.__eq__, left, right)))
            start = max(same - _LEAD, 0)
            left, right, where = left[start:], right[start:], f" at character {same + 1}"
        return (
            f"`{name.removeprefix('.')}` differs{where}: "
            f"{left_is} {shown(left)}, and {right_is} {shown(right)}."
        )


def shown(value: object) -> str:
    """`repr` escapes what a terminal would act on."""
    text = "nothing" if value is None else repr(value)
    return text if len(text) <= _SHOWN + 2 else text[:_SHOWN] + "..."


def differences(
    left: object, right: object, ignored: Collection[str] = (), path: tuple[str | int, ...] = ()
) -> Iterator[Difference]:
    """Null, an empty list and a missing field are alike, since clients write one for another."""
    if isinstance(left, dict) and isinstance(right, dict):
        for name in right | left:
            if name not in ignored:
                yield from differences(left.get(name), right.get(name), ignored, (*path, name))
    elif isinstance(left, list | tuple) and isinstance(right, list | tuple):
        for index in range(max(len(left), len(right))):
            if index in (len(left), len(right)):
                mine, theirs = (each[index] if index < len(each) else None for each in (left, right))
                yield Difference((*path, index), mine, theirs)
                break
            yield from differences(left[index], right[index], ignored, (*path, index))
    elif not _same(left, right):
        yield Difference(path, left, right)


def _same(left: object, right: object) -> bool:
    if isinstance(left, float) and isinstance(right, float):
        return left == right and math.copysign(1, left) == math.copysign(1, right)
    if left in (None, []) and right in (None, []):
        return True
    return left == right and isinstance(left, bool) == isinstance(right, bool)
