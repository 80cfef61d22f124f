"""A rank's connections to the others of its group."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from samebits.errors import StartupError
from samebits.kernels.interface import KernelSet
from samebits.kernels.sets import kernel_set
from samebits.workers.config import EngineConfig
from samebits.workers.messages import AllReduce
from samebits.workers.parallel import peer_mapping
from samebits.workers.parallel.communicator import Communicator
from samebits.workers.parallel.draws import LeaderDraws
from samebits.workers.parallel.layout import group_size, rank_in_group, shard_of
from samebits.workers.parallel.link import Link
from samebits.workers.parallel.network import rendezvous
from samebits.workers.parallel.overlap import Overlap
from samebits.workers.parallel.peer_buffers import PeerBuffers, SymmetricGather, SymmetricScatter
from samebits.workers.parallel.rank_info import RankInfo
from samebits.workers.parallel.stand_ins import StandInBuffers, StandIns, StandInTensorParallel
from samebits.workers.parallel.symmetric import open_symmetric_sum
from samebits.workers.parallel.tensor import TensorParallel
from samebits.workers.progress import progress

logger = logging.getLogger(__name__)

# An idle rank waits in a collective on the host. A peer that dies ends the wait by closing its sockets.
_FOR_EVER = timedelta(days=100 * 365)
_SYMMETRIC_MEMORY = "VLLM_ALLREDUCE_USE_SYMM_MEM"


class Ranks:
    """Joins the group. It uses torch's default process group, so a process can sit in one at a time."""

    def __init__(self, config: EngineConfig, rank_info: RankInfo | None) -> None:
        size, replica_size = group_size(config), config.tensor_parallel_size
        if rank_info is None and size > 1:
            raise StartupError(
                f"This layout has {size} ranks, which one process cannot run. Use `samebits serve`."
            )
        self.shard = shard_of(config, rank_info)
        self.logs_for_cluster = rank_info is None or rank_info.dp_rank == rank_info.tp_rank == 0
        self._invariant = config.invariant
        self._groups: list[Communicator] = []
        self._rehearsal = rank_info.rehearsal if rank_info else None

        # The whole group and this rank's replica, on the host.
        self.everyone = Communicator(invariant=config.invariant)
        if self._rehearsal:
            self.everyone = self._stand_ins(size, "gloo")
        elif rank_info is not None and size > 1:
            progress.begin("Connecting the ranks")
            rank = rank_in_group(config, rank_info)
            store = rendezvous(rank_info, rank, size)
            distributed.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_FOR_EVER)
            self.everyone = self._adopt(distributed.group.WORLD)
        self.replica = self._divide(replica_size, "gloo", _FOR_EVER)
        try:
            self.device = self._agree_on_device(config, rank_info)
        except StartupError:
            self.close()
            raise

        # The same two, for tensors on the device.
        self.experts, replica_on_device = self.everyone, self.replica
        if self.device.type == "cuda" or self._rehearsal:
            replica_on_device = self._divide(replica_size, "nccl")
            self.experts = replica_on_device if size == replica_size else self._divide(size, "nccl")
        self.tensor = self._tensor_parallel(replica_on_device)
        if config.gather == "symm_mem":
            try:
                self._use_peer_buffers()
            except StartupError:
                self.close(in_collective=True)  # after a timeout, the GPU answers no call
                raise

        # How many ranks draw on this device's memory.
        self.tenants = 1
        if self.device.type == "cpu" and not self._rehearsal:
            self.tenants = self.everyone.gather_json(host := socket.gethostname()).count(host)
        elif rank_info is not None and rank_info.shares_gpu:
            self.tenants = replica_size * config.data_parallel_size

    def kernels(self) -> KernelSet[Any]:
        if self.shard.partial_sums:
            return LeaderDraws(self.device, self.tensor.group)
        kernels = kernel_set(self.device, self._invariant)
        kernels.runs_ahead = self.tensor.group.size == 1 or self.tensor.symmetric_gather is not None
        kernels.overlaps = self.tensor.overlap is not None
        kernels.expert_ranks = self.shard.experts.count
        return kernels

    @property
    def all_reduce(self) -> AllReduce:
        if not self.tensor.partial_sums:
            return "off"
        if self.tensor.symmetric:
            return "symm_mem"
        return "nccl" if self.device.type == "cuda" else "gloo"

    @contextmanager
    def together(self) -> Iterator[None]:
        """Wait for all ranks after a stage that has no collectives. If one fails, all raise."""
        try:
            yield
        except Exception as error:
            where = "" if isinstance(error, StartupError) else f"Rank {self.everyone.index} could not start: "
            self.everyone.gather_json(where + (str(error) or repr(error)))
            raise
        if refusal := next(filter(None, self.everyone.gather_json(None)), None):
            raise StartupError(refusal)

    def close(self, *, in_collective: bool = False) -> None:
        """NCCL would wait for ranks that may be `in_collective`, so it is left to end with the process."""
        if self._groups and not (in_collective and self.device.type == "cuda"):
            distributed.destroy_process_group()
            # A group's sockets and threads last as long as its handle.
            while self._groups:
                self._groups.pop().handle = None

    def _agree_on_device(self, config: EngineConfig, rank_info: RankInfo | None) -> torch.device:
        with self.together():
            device = _choose_device(config.device, rank_info)
        if len(set(self.everyone.gather_json(device.type))) > 1:
            raise StartupError("Some ranks see a GPU and others do not. Give --device cuda or --device cpu.")
        return device

    def _adopt(self, handle: "distributed.ProcessGroup | None") -> Communicator:
        self._groups.append(Communicator(handle, invariant=self._invariant))
        return self._groups[-1]

    def _divide(self, size: int, backend: str, timeout: timedelta | None = None) -> Communicator:
        """Divide the group into runs of `size` ranks, and return this rank's."""
        if size == 1:
            return Communicator(invariant=self._invariant)
        if self._rehearsal:
            return self._stand_ins(size, backend)
        runs = [list(range(first, first + size)) for first in range(0, self.everyone.size, size)]
        # Without `device_id`, torch 2.15 and later choose NCCL's GPU by LOCAL_RANK or by the rank.
        device = self.device if backend == "nccl" else None
        options = None
        if backend == "nccl":  # or a gather that is to overlap would queue behind the next product
            options = distributed.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        # Every rank makes every one.
        handles = [distributed.new_group(run, timeout, backend, options, device_id=device) for run in runs]
        return self._adopt(handles[self.everyone.index // size])

    def _stand_ins(self, size: int, backend: str) -> Communicator:
        """The link is between devices. What the hosts tell each other takes no time."""
        assert self._rehearsal is not None
        link = Link(self._rehearsal, self.device) if backend == "nccl" else Link("none", torch.device("cpu"))
        return StandIns(size, link, invariant=self._invariant)

    def _tensor_parallel(self, group: Communicator) -> TensorParallel:
        # The exchange of EP is sized for a whole step.
        overlaps = group.size > 1 and not (self.shard.partial_sums or self.shard.spreads_experts)
        overlap = Overlap() if overlaps else None
        if self._rehearsal and group.size > 1:
            return StandInTensorParallel(group, self.shard.partial_sums, overlap=overlap)
        asked = self.everyone.gather_json(os.environ.get(_SYMMETRIC_MEMORY))
        if self._invariant and "1" in asked and self.logs_for_cluster:
            logger.warning(
                "%s=1 is ignored: under invariance no float is added across ranks. Add --no-invariant to "
                "use symmetric-memory all-reduce.",
                _SYMMETRIC_MEMORY,
            )
        if self.shard.partial_sums and self.device.type == "cuda" and "0" not in asked:
            return TensorParallel(group, True, open_symmetric_sum(self.replica, self.device))
        return TensorParallel(group, self.shard.partial_sums, overlap=overlap)

    def _use_peer_buffers(self) -> None:
        possible = self._rehearsal or peer_mapping.can_map(self.device)
        if possible and self.replica.size > 1 and not self.tensor.partial_sums:
            with self.together():
                gather = SymmetricGather(self._peer_buffers(self.replica, self.tensor.group))
            self.tensor = replace(self.tensor, symmetric_gather=gather)
        if possible and self.shard.spreads_experts and peer_mapping.on_one_host(self.everyone):
            self.experts.scatter = SymmetricScatter(self._peer_buffers(self.everyone, self.experts))
        if not (self.tensor.symmetric_gather or self.experts.scatter) and self.logs_for_cluster:
            logger.warning(
                "--gather symm_mem has no effect here. It is for GPUs of one host, with EP or with TP under "
                "invariance."
            )

    def _peer_buffers(self, hosts: Communicator, devices: Communicator) -> PeerBuffers:
        if self._rehearsal:
            return StandInBuffers(hosts.size, Link(self._rehearsal, self.device), self.device)
        progress.begin("Checking symmetric memory against NCCL")
        return peer_mapping.open_buffers(hosts, devices, self.device)


def _choose_device(name: str | None, rank_info: RankInfo | None) -> torch.device:
    if name != "cpu" and torch.cuda.is_available():
        if rank_info is not None:
            torch.cuda.set_device(rank_info.gpu)
        return torch.device("cuda", torch.cuda.current_device())
    if name == "cuda":
        raise StartupError(f"--device cuda cannot be used: {_why_no_gpu()}, or use --device cpu.")
    if name is None and rank_info is not None and rank_info.gpu_reserved:
        complaint = f"Ray has reserved a GPU, but {_why_no_gpu()}, or use --device cpu."
        if torch.version.cuda:
            raise StartupError(complaint)
        logger.warning("%s The model runs on CPUs.", complaint)  # whoever installed that build chose them
    return torch.device("cpu")


def _why_no_gpu() -> str:
    """The cause and its cure."""
    if not torch.version.cuda:
        return "this build of torch has no CUDA. Install one that has"
    cause = ""
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except RuntimeError as error:  # unlike `is_available`, it tells an old driver from a missing one
        cause = f" ({str(error).splitlines()[0].partition('. ')[0]})"
    return (
        f"torch sees no GPU{cause}. Install an NVIDIA driver for CUDA {torch.version.cuda} and put it on the "
        "library path, install a build of torch for the driver that you have"
    )
