"""The ways in which checkpoints store experts. Models ask for DeepSeek's names, which are translated here."""

import re
from collections.abc import Collection
from typing import NamedTuple

from samebits.workers.checkpoints.rows import Rows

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

    def place(self, part: Rows, experts: int) -> Place:
        match = _EXPERT.fullmatch(part.name)
        if match is None:
            return Place(part.name.replace("mlp.gate.weight", self.router), part.shape)
        layer, expert, role = match.groups()
        name = layer + getattr(self, role)
        if "{}" in name:
            return Place(name.format(expert), part.shape)
        rows, columns = part.shape
        shape = (experts, rows if role == "down" else 2 * rows, columns)
        return Place(name, shape, (int(expert),), rows if role == "up" else 0)


def _within(block: str, *names: str) -> ExpertNames:
    return ExpertNames(*(f"{block}.{name}" for name in names))


_STACKED = ("experts.gate_up_proj", "experts.gate_up_proj", "experts.down_proj")
_KNOWN_NAMES = (
    # As DeepSeek and Qwen, Mixtral, and Granite publish them.
    _within("mlp", "gate.weight", *(f"experts.{{}}.{role}_proj.weight" for role in ("gate", "up", "down"))),
    _within("block_sparse_moe", "gate.weight", *(f"experts.{{}}.w{number}.weight" for number in (1, 3, 2))),
    _within("block_sparse_moe", "router.layer.weight", *["input_linear.weight"] * 2, "output_linear.weight"),
    # As transformers 5 holds them in memory, and saves them with save_original_format=False.
    _within("mlp", "gate.weight", *_STACKED),
    _within("block_sparse_moe", "router.weight", *_STACKED),
)


def detect_expert_names(names: Collection[str]) -> ExpertNames:
    """The one that fits best, so that a tensor that is missing is reported under the name it should have."""
    within_layers = {name.split(".", 3)[-1] for name in names}
    return max(_KNOWN_NAMES, key=lambda known: sum(name.format(0) in within_layers for name in known))
