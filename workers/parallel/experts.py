"""Expert parallelism: a token goes from its home rank to its experts, and each one's output comes back.

The home rank weights and adds the outputs in slot order, as a single rank would. Nothing is ever dropped.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from samebits.kernels.interface import NO_EXPERT
from samebits.workers.parallel.communicator import Communicator
from samebits.workers.parallel.shard import Shard

# This rank's experts: from [rows, hidden] and their numbers here, [rows, slots], to [rows, slots, hidden].
Experts = Callable[[Tensor, Tensor], Tensor]

# A row's expert ids travel behind it, in a multiple of this many bytes, so that every row stays aligned.
_ID_BYTES = 32


class ExpertSizes(NamedTuple):
    experts: int
    top_k: int
    hidden_size: int
    width: int


class ExpertExchange:
    """Call `begin` before each step. `replica` is this rank's TP group, whose ranks divide its tokens."""

    def __init__(
        self,
        group: Communicator,
        replica: Communicator,
        shard: Shard,
        sizes: ExpertSizes,
        max_rows: int,
        device: torch.device,
    ) -> None:
        self._group = group
        self._replica = replica
        experts = sizes.experts
        # What this rank needs if every token of the largest step picks as many of its experts as it can.
        slots = min(sizes.top_k, shard.experts.largest(experts))
        row_bytes = (2 * sizes.hidden_size + sizes.width) * torch.bfloat16.itemsize
        self.most_received = group.size * self._home_size(max_rows) * slots
        self.most_bytes = self.most_received * row_bytes
        owners, numbers = torch.empty((2, experts), dtype=torch.int32)
        for rank in range(group.size):
            held = torch.tensor(shard.experts_on(rank, experts))
            owners[held], numbers[held] = rank, torch.arange(len(held), dtype=torch.int32)
        self._owners = owners.long().to(device)
        # Each expert's number on this rank. Indexing by NO_EXPERT reads the extra, last entry.
        numbers = functional.pad(
            numbers.masked_fill(owners != group.index, NO_EXPERT), (0, 1), value=NO_EXPERT
        )
        self._numbers_here = numbers.to(device)
        self._ranks = torch.arange(group.size, device=device)
        self._is_padding = torch.ones((max_rows, 1), dtype=torch.bool, device=device)
        self._home_tokens = 0
        self._padded = False

    def begin(self, tokens: int, rows: int, *, padded: bool) -> None:
        """Only `padded` steps can run in a graph. They need the same `rows` on every rank."""
        size = self._home_size(rows)
        self._home_tokens = min(max(tokens - self._replica.index * size, 0), size)
        self._padded = padded
        if padded:
            self._is_padding[:size].fill_(True)[: self._home_tokens].fill_(False)

    def home_rows(self, x: Tensor) -> Tensor:
        """This rank's share of its replica's rows, padded to the size of the others'."""
        size = self._home_size(len(x))
        home = x[self._replica.index * size :][:size]
        return home if len(home) == size else functional.pad(home, (0, 0, 0, size - len(home)))

    def all_rows(self, home: Tensor, rows: int) -> Tensor:
        return self._replica.gather(home).flatten(0, 1)[:rows]

    def dispatch(self, home: Tensor, expert_ids: Tensor, experts: Experts) -> Tensor:
        """The output of each slot's expert, wherever it is: [rows, slots, hidden]."""
        return (self._dispatch_padded if self._padded else self._dispatch_exact)(home, expert_ids, experts)

    def _home_size(self, rows: int) -> int:
        return -(-rows // self._replica.size)

    def _dispatch_padded(self, home: Tensor, expert_ids: Tensor, experts: Experts) -> Tensor:
        """Shapes cannot follow the routing, so every rank gets every row, with room to answer each slot."""
        rows, slots = expert_ids.shape
        wanted = expert_ids.masked_fill(self._is_padding[:rows], NO_EXPERT)
        received, ids = _unpack(self._group.gather(_pack(home, wanted)).flatten(0, 1), home, slots)
        answers = self._group.all_to_all(experts(received, self._numbers_here[ids]))
        places = torch.arange(rows * slots, device=home.device)
        places = places.add(self._owners[expert_ids].flatten(), alpha=rows * slots)
        return answers.flatten(0, 1).index_select(0, places).view(rows, slots, -1)

    def _dispatch_exact(self, home: Tensor, expert_ids: Tensor, experts: Experts) -> Tensor:
        """One row for each slot. The host must know how many go where, so this waits for the device."""
        rows, slots = expert_ids.shape
        ids = expert_ids[: self._home_tokens].flatten()
        owners, order = self._owners[ids].sort(stable=True)
        counts = (owners == self._ranks[:, None]).sum(1)
        sent, due = torch.stack([counts, self._group.all_to_all(counts)]).tolist()
        arrived = self._group.all_to_all(_pack(home[order // slots], ids[order, None]), sent, due)
        if len(arrived):
            received, ids = _unpack(arrived, home, 1)
            outputs = experts(received, self._numbers_here[ids]).flatten(0, 1)
        else:
            outputs = home[:0]
        answers = self._group.all_to_all(outputs, due, sent)
        return (
            home.new_zeros((rows * slots, home.shape[1])).index_copy_(0, order, answers).view(rows, slots, -1)
        )


def _pack(x: Tensor, ids: Tensor) -> Tensor:
    width, id_bytes = x.shape[1] * x.itemsize, ids.shape[1] * ids.itemsize
    size = width + id_bytes + -id_bytes % _ID_BYTES
    packed = torch.zeros((len(x), size), dtype=torch.uint8, device=x.device)
    if len(x):
        packed[:, :width].view(x.dtype).copy_(x)
        packed[:, width : width + id_bytes].view(ids.dtype).copy_(ids)
    return packed


def _unpack(packed: Tensor, like: Tensor, slots: int) -> tuple[Tensor, Tensor]:
    width = like.shape[1] * like.itemsize
    return packed[:, :width].view(like.dtype), packed[:, width:].view(torch.int32)[:, :slots]
