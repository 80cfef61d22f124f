"""Stand-ins for the peers of rank 0, so that one device can rehearse a layout.

A step has its true shapes and kernels. Its values are finite and varied, but they are not the model's.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits.kernels.gathered import as_words
from samebits.kernels.interface import NO_EXPERT, DecoderKernels, Matrix
from samebits.workers.parallel.communicator import Communicator
from samebits.workers.parallel.link import Link
from samebits.workers.parallel.logits import Logits
from samebits.workers.parallel.peer_buffers import BUFFER_BYTES, PeerBuffers
from samebits.workers.parallel.tensor import TensorParallel

_NOISE_ROWS = 64
_DISTINCT_ROUTES = 4096


class StandIns(Communicator):
    """Rank 0 of `size`, whose peers say whatever it says."""

    def __init__(self, size: int, link: Link, *, invariant: bool = True) -> None:
        super().__init__(invariant=invariant)
        self.size, self._link = size, link
        self._noise: dict[int, Tensor] = {}  # by width

    def gather(self, x: Tensor) -> Tensor:
        return self._fill(x.new_empty((self.size, *x.shape)), x.contiguous())

    def gather_while(self, x: Tensor, meanwhile: Callable[[], None]) -> Tensor:
        x, gathered = x.contiguous(), x.new_empty((self.size, *x.shape))
        if not x.is_cuda:
            meanwhile()
            return self._fill(gathered, x)
        # torch.cuda's own streams would cost the host more time than a call of NCCL does.
        computing = torch.accelerator.current_stream(x.device.index)
        self._stream.wait_stream(computing)
        with self._stream:
            self._fill(gathered, x)
        arrived = self._stream.record_event()
        meanwhile()
        computing.wait_event(arrived)
        return gathered

    @cached_property
    def _stream(self) -> torch.Stream:
        return torch.Stream(priority=-1)

    def _fill(self, gathered: Tensor, x: Tensor) -> Tensor:
        with self._link.transfer(x.nbytes * (self.size - 1)):
            if x.data_ptr() % 16 or x.nbytes % 16:
                return gathered.copy_(x)
            if x.is_cuda:
                from samebits.kernels.cuda.peers.repeat import repeat  # it imports Triton

                return repeat(x, gathered)
            as_words(gathered.view(self.size, -1)).copy_(as_words(x.view(-1)))
            return gathered

    def all_to_all(self, x: Tensor, sent: list[int] | None = None, due: list[int] | None = None) -> Tensor:
        """The peers' rows are noise. This rank's own would not do: those of unused slots are undefined."""
        rows, own = (len(x), len(x) // self.size) if due is None else (sum(due), due[0])
        width, slots = x.shape[-1], x.shape[1:-1].numel()
        if width not in self._noise:  # in an eager step, since one comes before every capture
            generator = torch.Generator().manual_seed(0)
            self._noise[width] = torch.randn((_NOISE_ROWS, width), generator=generator).to(x)
        with self._link.transfer(max(rows - own, len(x) - own) * slots * width * x.itemsize):
            filled = x.new_empty((-(-rows * slots // _NOISE_ROWS), _NOISE_ROWS, width))
            as_words(filled).copy_(as_words(self._noise[width]))
            received = filled.flatten(0, 1)[: rows * slots].view(rows, *x.shape[1:])
            received[:own].copy_(x[:own])
            return received

    def _all_reduce(self, x: Tensor) -> None:
        with self._link.transfer(2 * x.nbytes * (self.size - 1) // self.size):
            pass

    def broadcast_(self, x: Tensor) -> Tensor:
        with self._link.transfer(x.nbytes):
            return x


class StandInBuffers(PeerBuffers):
    """What this rank would write to its peers, it writes where theirs would arrive."""

    def __init__(self, size: int, link: Link, device: torch.device) -> None:
        super().__init__(torch.zeros(BUFFER_BYTES, dtype=torch.uint8, device=device), 0, size)
        self._link = link
        self._addresses: dict[int, Tensor] = {}  # by the bytes from one peer's columns to the next's

    def exchange(self, x: Tensor, start: int, stride: int, wanted: Tensor | None = None) -> None:
        """Rows that are not `wanted` keep an earlier answer, which is finite."""
        with self._link.transfer(x.shape[-2] * stride * (self.size - 1) // self.size, direct=True):
            (self._by_kernel if x.is_cuda else self._by_copy)(x, start, stride, wanted)

    def _by_kernel(self, x: Tensor, start: int, stride: int, wanted: Tensor | None) -> None:
        from samebits.kernels.cuda.peers.write import write  # it imports Triton

        apart = stride // self.size if wanted is None else 0
        if apart not in self._addresses:  # in an eager step, since one comes before every capture
            self._addresses[apart] = self.own.data_ptr() + apart * torch.arange(self.size, device=x.device)
        write(x, wanted, self._addresses[apart], 0, start, stride)

    def _by_copy(self, x: Tensor, start: int, stride: int, wanted: Tensor | None) -> None:
        rows, x = x.shape[-2], as_words(x.contiguous())
        target = self.own[start : start + rows * stride].view(x.dtype).view(rows, -1, x.shape[-1])
        if wanted is None:
            target.copy_(x[:, None])
        else:
            torch.where(wanted[0, :, None] >= 0, x[0], target[:, 0], out=target[:, 0])

    def barrier(self) -> None:
        """Its time is part of an exchange's."""


class StandInTensorParallel(TensorParallel):
    def embed(
        self, kernels: DecoderKernels[Any], table: Matrix, token_ids: Tensor, vocabulary: int
    ) -> Tensor:
        """The peers' tokens get rows of this rank's. As zeros they would all pick the same experts."""
        return super().embed(kernels, table, token_ids % table.rows, vocabulary)

    def divide_logits(self, logits: Tensor, vocabulary: int) -> Logits:
        divided = super().divide_logits(logits, vocabulary)
        return _StandInLogits(divided.values, divided.own, divided.rows, divided.group)


class _StandInLogits(Logits):
    def _blank(self, words: int) -> Tensor:
        """The peers draw any tokens, for the same reason. Read as a logprob, a token's id is finite."""
        return torch.randint(self.values.shape[1], (words,), dtype=torch.int32, device=self.values.device)


class StandInRouting:
    """The experts that the peers' tokens pick: evenly, and whatever this rank's tokens pick.

    Every replica has as many tokens as this one, and divides them among its ranks in the same way.
    """

    def __init__(
        self, ranks: int, replica_size: int, experts: int, slots: int, home_rows: int, device: torch.device
    ) -> None:
        self._experts, self._slots = experts, slots
        self._rng = np.random.default_rng(0)
        routes = self._rng.random((_DISTINCT_ROUTES, experts)).argsort(1)[:, :slots]
        routes = routes[self._rng.integers(_DISTINCT_ROUTES, size=(ranks - 1) * home_rows + _DISTINCT_ROUTES)]
        self._routes = torch.tensor(routes, dtype=torch.int32, device=device)
        self._places = np.arange(1, ranks) % replica_size  # of each peer in its replica
        self._peer_tokens = np.zeros(ranks - 1, np.int64)
        self._is_padding = torch.ones((ranks - 1, home_rows, 1), dtype=torch.bool, device=device)
        self._places_on_device = torch.tensor(self._places, device=device)[:, None]
        self._rows = torch.arange(home_rows, device=device)

    def begin(self, tokens: int, home_rows: int, *, padded: bool) -> None:
        self._peer_tokens = (tokens - self._places * home_rows).clip(0, home_rows)
        if padded:
            rows = self._rows[:home_rows].add(self._places_on_device, alpha=home_rows)
            self._is_padding[:, :home_rows, 0] = rows >= tokens
            # A graph always reads the same routes, so these change in place.
            self._routes.add_(int(self._rng.integers(self._experts))).remainder_(self._experts)

    def replace_ids_(self, expert_ids: Tensor) -> None:
        """In the gathered [ranks * rows, slots] of a padded step."""
        peers = torch.unflatten(expert_ids, 0, (len(self._places) + 1, -1))[1:]
        routes = self._routes[int(self._rng.integers(_DISTINCT_ROUTES)) :][: peers.shape[:2].numel()]
        peers.copy_(routes.view(peers.shape)).masked_fill_(self._is_padding[:, : peers.shape[1]], NO_EXPERT)

    def replace_counts_(self, counts: Tensor) -> None:
        """In the gathered [ranks, experts] of an eager step."""
        drawn = self._rng.binomial(self._peer_tokens[:, None], self._slots / self._experts, counts[1:].shape)
        counts[1:].copy_(torch.from_numpy(drawn), non_blocking=True)
