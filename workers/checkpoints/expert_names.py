"""How checkpoints name and store experts. Models ask for the `SEPARATE` names, which are translated here."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

_EXPERT = re.compile(r"(.+\.)mlp\.experts\.(\d+)\.(gate|up|down)_proj\.weight")


class Place(NamedTuple):
    """Where a tensor sits in a checkpoint."""

    name: str
    shape: tuple[int, ...]
    expert: tuple[int, ...] = ()  # its index, if the stored tensor is a stack
    first_row: int = 0


class ExpertNames(NamedTuple):
    """Names within a layer. One without {} is a stack of all experts, with gate rows above up rows."""

    router: str
    gate: str
    up: str
    down: str

    def place(self, name: str, shape: tuple[int, ...], experts: int) -> Place:
        match = _EXPERT.fullmatch(name)
        if match is None:
            return Place(name.replace(SEPARATE.router, self.router), shape)
        layer, expert, role = match.groups()
        stored = layer + getattr(self, role)
        if "{}" in stored:
            return Place(stored.format(expert), shape)
        rows, columns = shape
        stack = (experts, rows if role == "down" else 2 * rows, columns)
        return Place(stored, stack, (int(expert),), rows if role == "up" else 0)


SEPARATE = ExpertNames(
    router="mlp.gate.weight",
    gate="mlp.experts.{}.gate_proj.weight",
    up="mlp.experts.{}.up_proj.weight",
    down="mlp.experts.{}.down_proj.weight",
)
STACKED = ExpertNames(
    router="mlp.gate.weight",
    gate="mlp.experts.gate_up_proj",
    up="mlp.experts.gate_up_proj",
    down="mlp.experts.down_proj",
)


def detect_expert_names(names: Collection[str], namings: Sequence[ExpertNames]) -> ExpertNames:
    """The one that fits best, so that a tensor that is missing is reported under the name it should have."""
    within_layers = {name.split(".", 3)[-1] for name in names}
    return max(namings, key=lambda naming: sum(name.format(0) in within_layers for name in naming))
