"""Typed access to a model's JSON configuration, with errors that name the file and the key."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from samebits.errors import StartupError


@dataclass(frozen=True)
class Settings:
    """A null counts as absent. A key that is absent and has no default is an error."""

    path: Path
    values: Mapping[str, Any]
    prefix: str = ""

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def key_in_use(self, *keys: str) -> str:
        """Whichever of a setting's names this file uses."""
        return next(filter(self.has, keys), keys[0])

    def integer(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self._get(key, default)
        if not (_is_number(value) and value == int(value) and value >= least):
            self.invalid(key, f"an integer of at least {least}")
        return int(value)

    def number(self, key: str, default: float | None = None, *, zero: bool = False) -> float:
        value = self._get(key, default)
        if not (_is_number(value) and (value >= 0 if zero else value > 0)):
            self.invalid(key, "a number of at least 0" if zero else "a number above 0")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self._get(key, default)
        if value not in (True, False):
            self.invalid(key, "true or false")
        return bool(value)

    def indices(self, key: str) -> list[int]:
        """Reads one index or a list of them."""
        value = self._get(key, [])
        indices = value if isinstance(value, list) else [value]
        if not all(type(index) is int and index >= 0 for index in indices):
            self.invalid(key, "an integer of at least 0, or a list of them")
        return indices

    def choice(self, key: str, implemented: Iterable[Any], default: Any = None) -> Any:
        value, choices = self._get(key, default), list(implemented)
        if value not in choices:
            self.refuse(key, f"Use a model with {' or '.join(map(json.dumps, choices))}.")
        return value

    def for_each_layer(self, key: str, implemented: Iterable[str], default: list[str]) -> list[str]:
        kinds, choices = self._get(key, default), list(implemented)
        if not isinstance(kinds, list) or len(kinds) != len(default):
            self.invalid(key, f"a list with an entry for each of the {len(default)} layers")
        if any(kind not in choices for kind in kinds):
            self.refuse(key, f"Use a model whose layers are {' or '.join(choices)}.")
        return kinds

    def section(self, key: str) -> "Settings":
        value = self._get(key, {})
        if not isinstance(value, dict):
            self.invalid(key, "a JSON object")
        return Settings(self.path, value, f"{self.prefix}{key}.")

    def refuse(self, key: str, advice: str = "Use a model without it.") -> NoReturn:
        raise StartupError(f"{self._quote(key)}, which samebits does not implement. {advice}")

    def invalid(self, key: str, expected: str) -> NoReturn:
        raise StartupError(f"{self._quote(key)}. It must be {expected}.")

    def _quote(self, key: str) -> str:
        return f"{self.path} sets {self.prefix}{key} to {json.dumps(self.values.get(key))}"

    def _get(self, key: str, default: Any) -> Any:
        if self.has(key):
            return self.values[key]
        if default is None:
            raise StartupError(f"{self.path} lacks {self.prefix}{key}. Add it, or download the file again.")
        return default


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))
