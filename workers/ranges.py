"""How a numeric sampling parameter is declared: its type and its range, in one annotation."""

import math
from numbers import Integral, Real
from types import NoneType
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

INT64_MAX = 2**63 - 1


class Range(NamedTuple):
    low: float
    high: float = INT64_MAX
    above: bool = False  # `low` itself is refused
    # `ranges_of` fills these in from the type.
    whole: bool = False
    optional: bool = False

    def holds(self, value: Any) -> bool:
        if value is None:
            return self.optional
        # Asking the abstract classes is slow, and a burst of requests waits for it.
        if not (type(value) is int or (type(value) is float and not self.whole)):
            if isinstance(value, bool) or not isinstance(value, Integral if self.whole else Real):
                return False
            # numpy would round a bound to a narrow float's precision.
            value = int(value) if isinstance(value, Integral) else float(value)
        return bool((self.low < value if self.above else self.low <= value) and value <= self.high)

    def __str__(self) -> str:
        """Completes "must be"."""
        low, high = (str(bound).removesuffix(".0") for bound in (self.low, self.high))
        start, end = (
            (f"above {low}", f" and at most {high}") if self.above else (f"from {low}", f" to {high}")
        )
        return f"a {'whole ' if self.whole else ''}number {start}{end if self.high < math.inf else ''}"


def ranges_of(holder: type) -> dict[str, Range]:
    """Of the fields that are annotated like `Annotated[int | None, Range(0, 20)]`."""
    ranges = {}
    for name, hint in get_type_hints(holder, include_extras=True).items():
        if get_origin(hint) is Annotated:
            kind, declared = get_args(hint)
            kinds = get_args(kind) or (kind,)
            ranges[name] = declared._replace(whole=int in kinds, optional=NoneType in kinds)
    return ranges
