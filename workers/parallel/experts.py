"""Expert parallelism: a token goes from its home rank to its experts, and each one's output comes back.

The home rank weights and adds the outputs in slot order, as a single rank would. Nothing is ever dropped.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from samebits.kernels.gathered import as_words
from samebits.kernels.interface import NO_EXPERT
from samebits.workers.parallel.communicator import Communicator
from samebits.workers.parallel.rounds import plan_rounds
from samebits.workers.parallel.shard import Shard
from samebits.workers.parallel.stand_ins import StandInRouting, StandIns

# This rank's experts: from [rows, hidden] and their numbers here, [rows, slots], to [rows, slots, hidden].
Experts = Callable[[Tensor, Tensor], Tensor]

# A row's expert ids travel behind it, in a multiple of this many bytes, so that every row stays aligned.
_ID_BYTES = 32
# The most bytes of rows in one collective. NVLink moves them in about the time that a host takes to launch a
# layer, so more padding than this would cost more than a graph saves.
BUFFER_BYTES = 256 << 20


class ExpertSizes(NamedTuple):
    experts: int
    top_k: int
    hidden_size: int
    width: int


class _Counts(NamedTuple):
    """How many slots each rank has for each expert."""

    order: Tensor  # this rank's slots, by expert
    on_device: Tensor
    on_host: Tensor
    copied: torch.Event | None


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
        experts, self._slots = sizes.experts, sizes.top_k
        self._buffer_rows = max(BUFFER_BYTES // (sizes.hidden_size * torch.bfloat16.itemsize), group.size)
        # The most rows that this rank's experts get at once, and the memory for them and their outputs.
        self.most_received = min(self._group_slots(max_rows), self._buffer_rows)
        self.most_bytes = self.most_received * (2 * sizes.hidden_size + sizes.width) * torch.bfloat16.itemsize
        held = [shard.experts_on(rank, experts) for rank in range(group.size)]
        # Each expert's place when they are listed rank by rank, and each rank's first place.
        places = torch.tensor([expert for share in held for expert in share]).argsort()
        self._firsts = np.cumsum([0, *map(len, held)])
        owners = torch.searchsorted(torch.from_numpy(self._firsts), places, right=True) - 1
        self._places, self._owners = places.to(device), owners.to(device)
        # Each expert's number on this rank. Indexing by NO_EXPERT reads the extra, last entry.
        numbers = (places - self._firsts[group.index]).masked_fill(owners != group.index, NO_EXPERT)
        self._numbers_here = functional.pad(numbers, (0, 1), value=NO_EXPERT).int().to(device)
        self._arrival_order = torch.arange(len(held[group.index])).repeat(group.size).int().to(device)
        self._is_padding = torch.ones((max_rows, 1), dtype=torch.bool, device=device)
        self._home_tokens = 0
        self._padded = False
        self._stand_ins = None
        if isinstance(group, StandIns):
            self._stand_ins = StandInRouting(
                group.size, replica.size, experts, sizes.top_k, self._home_size(max_rows), device
            )

    def can_pad(self, rows: int) -> bool:
        """Whether the buffer has room to answer every slot of a step of so many rows on every replica."""
        return self._group_slots(rows) <= self._buffer_rows

    def begin(self, tokens: int, rows: int, *, padded: bool) -> None:
        """Only `padded` steps can run in a graph. They need the same `rows` on every rank."""
        size = self._home_size(rows)
        self._home_tokens = min(max(tokens - self._replica.index * size, 0), size)
        self._padded = padded
        if padded:
            self._is_padding[:size].fill_(True)[: self._home_tokens].fill_(False)
        if self._stand_ins:
            self._stand_ins.begin(tokens, size, padded=padded)

    def home_rows(self, x: Tensor) -> Tensor:
        """This rank's share of its replica's rows, padded to the size of the others'."""
        size = self._home_size(len(x))
        home = x[self._replica.index * size :][:size]
        return home if len(home) == size else functional.pad(home, (0, 0, 0, size - len(home)))

    def all_rows(self, home: Tensor, rows: int) -> Tensor:
        return self._replica.gather(home).flatten(0, 1)[:rows]

    def prepare(self, home: Tensor, expert_ids: Tensor, experts: Experts) -> Callable[[], Tensor]:
        """Returns what gives the output of each slot's expert, wherever it is: [rows, slots, hidden].

        Work that is queued before that call keeps the device busy while the host plans the exchange.
        """
        if self._padded:
            return partial(self._dispatch_padded, home, expert_ids, experts)
        return partial(self._dispatch_exact, home, expert_ids, experts, self._count(expert_ids))

    def _home_size(self, rows: int) -> int:
        return -(-rows // self._replica.size)

    def _group_slots(self, rows: int) -> int:
        return self._group.size * self._home_size(rows) * self._slots

    def _dispatch_padded(self, home: Tensor, expert_ids: Tensor, experts: Experts) -> Tensor:
        """Shapes cannot follow the routing, so every rank gets every row, with room to answer each slot."""
        rows, slots = expert_ids.shape
        wanted = expert_ids.masked_fill(self._is_padding[:rows], NO_EXPERT)
        received, ids = _unpack(self._group.gather(_pack(home, wanted)).flatten(0, 1), home, slots)
        if self._stand_ins:
            self._stand_ins.replace_ids_(ids)
        numbers, size = self._numbers_here[ids], self._group.size
        outputs = experts(received, numbers)
        if (scatter := self._group.scatter) and scatter.takes(outputs):
            # The next layer's gather comes after these are read, and before a peer can write again.
            answers = scatter.deliver(outputs.view(size, rows * slots, -1), numbers.view(size, -1))
            return answers.view(rows, slots, -1)
        answers = self._group.all_to_all(outputs)
        places = torch.arange(rows * slots, device=home.device)
        places = places.add(self._owners[expert_ids].flatten(), alpha=rows * slots)
        return answers.flatten(0, 1).index_select(0, places).view(rows, slots, -1)

    def _count(self, expert_ids: Tensor) -> _Counts:
        # By expert, so that a round needs the weights of only some, and the counts tell each row's expert.
        places, order = self._places[expert_ids[: self._home_tokens].flatten()].sort(stable=True)
        own = torch.zeros_like(self._places).scatter_add_(0, places, torch.ones_like(places))
        counts = self._group.gather(own)
        if self._stand_ins:
            self._stand_ins.replace_counts_(counts)
        on_host, copied = counts.to("cpu", non_blocking=True), None
        if counts.is_cuda:
            copied = torch.Event(counts.device)
            copied.record()
        return _Counts(order, counts, on_host, copied)

    def _dispatch_exact(self, home: Tensor, expert_ids: Tensor, experts: Experts, counted: _Counts) -> Tensor:
        """One row for each slot. The host must know how many go where, so it waits for the counts."""
        group, (rows, slots) = self._group, expert_ids.shape
        order, counts, on_host, copied = counted
        counts_here = counts[:, self._firsts[group.index] : self._firsts[group.index + 1]].flatten()
        answers = home.new_empty((rows * slots, home.shape[1]))
        answers[len(order) :].zero_()

        if copied:
            copied.synchronize()
        between_ranks = np.add.reduceat(on_host.numpy(), self._firsts[:-1], axis=1)
        arrivals = int(between_ranks[:, group.index].sum())
        numbers = self._arrival_order.repeat_interleave(counts_here, output_size=arrivals)
        for sent, due in plan_rounds(between_ranks, group.index, self._buffer_rows):
            chosen = torch.cat([order[run] for run in sent])
            sent_rows, due_rows = ([run.stop - run.start for run in runs] for runs in (sent, due))
            # One name, so that each buffer is freed once the next is made.
            x = group.all_to_all(home.index_select(0, chosen // slots), sent_rows, due_rows)
            if len(x):
                x = experts(x, torch.cat([numbers[run] for run in due])[:, None]).flatten(0, 1)
            x = group.all_to_all(x, due_rows, sent_rows)
            as_words(answers).index_copy_(0, chosen, as_words(x))
            del x
        return answers.view(rows, slots, -1)


def _pack(x: Tensor, ids: Tensor) -> Tensor:
    width, id_bytes = x.shape[1] * x.itemsize, ids.shape[1] * ids.itemsize
    size = width + id_bytes + -id_bytes % _ID_BYTES
    packed = torch.zeros((len(x), size), dtype=torch.uint8, device=x.device)
    packed[:, :width].view(x.dtype).copy_(x)
    packed[:, width : width + id_bytes].view(ids.dtype).copy_(ids)
    return packed


def _unpack(packed: Tensor, like: Tensor, slots: int) -> tuple[Tensor, Tensor]:
    width = like.shape[1] * like.itemsize
    return packed[:, :width].view(like.dtype), packed[:, width:].view(torch.int32)[:, :slots]
