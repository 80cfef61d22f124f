"""How checkpoints name and store experts. Models ask for the `SEPARATE` names, which are translated here."""

import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

_EXPERT = re.compile(
    r"(.+\.)mlp\.experts\.(\d+)\.(gate|up|down)_proj\.(weight|bias|weight_blocks|weight_scales)"
)


class Place(NamedTuple):
    """Where a tensor sits in a checkpoint."""

    name: str
    shape: tuple[int, ...]
    expert: tuple[int, ...] = ()  # its index, if the stored tensor is a stack
    first_row: int = 0
    step: int = 1
    transposed: bool = False

    def rows(self, span: range) -> range:
        """Which of the stored matrix's rows, or columns if it is transposed, hold those of `span`."""
        first, last = (self.first_row + row * self.step for row in (span[0], span[-1]))
        return range(first, last + 1, span.step * self.step)

    def take(self, stored: Any, rows: range) -> Any:
        """A view of a tensor, or a part of a safetensors slice, which takes no step."""
        run = slice(rows.start, rows.stop)
        found = stored[(*self.expert, slice(None), run)].T if self.transposed else stored[(*self.expert, run)]
        return found[:: rows.step]

    def extent(self, stored: range, rows: range) -> range:
        """The shortest run of a tensor's bytes that holds all that `take` gives."""
        for index, count in zip(self.expert, self.shape, strict=False):
            stored = stored[index * len(stored) // count : (index + 1) * len(stored) // count]
        if self.transposed:
            return stored
        width = len(stored) // self.shape[len(self.expert)]
        return stored[rows.start * width : rows.stop * width]


class ExpertNames(NamedTuple):
    """Names within a layer. One without {} is a stack of all experts, with gate rows above up rows."""

    router: str
    gate: str
    up: str
    down: str
    # As in gpt-oss: gate rows and up rows alternate, and a stack is transposed unless it is MXFP4.
    interleaved: bool = False

    def place(self, name: str, shape: tuple[int, ...], experts: int) -> Place:
        match = _EXPERT.fullmatch(name)
        if match is None:
            name = name.replace("mlp.gate.bias", self.router.removesuffix("weight") + "bias")
            return Place(name.replace(SEPARATE.router, self.router), shape)
        layer, expert, role, kind = match.groups()
        stored = layer + getattr(self, role)
        if "{}" in stored:
            return Place(stored.format(expert), shape)
        rows, *columns = shape
        height, up = rows if role == "down" else 2 * rows, role == "up"
        if not self.interleaved:
            return Place(stored, (experts, height, *columns), (int(expert),), rows * up)
        if kind == "weight":
            return Place(stored, (experts, *columns, height), (int(expert),), int(up), height // rows, True)
        stored += "_" + kind.removeprefix("weight_")
        return Place(stored, (experts, height, *columns), (int(expert),), int(up), height // rows)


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
    return max(namings, key=lambda naming: sum(name.format(0) in within_layers for name in naming[:4]))
