"""Weights that a trainer pushes: collected in a folder on each node, and then applied like any checkpoint."""

import asyncio
import shutil
import tempfile
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from samebits.cluster.fleet.actor import WorkerLocation
from samebits.cluster.fleet.control import Control
from samebits.cluster.fleet.receivers import Receivers, remove_folder
from samebits.cluster.requests.handle import UnavailableError
from samebits.cluster.runtime.connection import ray_failure
from samebits.errors import RequestError
from samebits.workers.messages import Checkpoint
from samebits.workers.pushes.protocol import PushedTensor, TrainerGroup

_REMOVAL_SECONDS = 20  # that a shutdown waits


@dataclass
class _Push:
    """All that comes between one start and its finish."""

    checkpoint: Checkpoint
    files: dict[str, str] = field(default_factory=dict)  # of each tensor
    receiving: bool = False
    fault: str | None = None


class Pushes:
    """For one trainer at a time. No weight changes before `finish`."""

    def __init__(self, control: Control, seconds: float) -> None:
        self._control, self._seconds = control, seconds
        self._root = Path(tempfile.gettempdir(), f"samebits-pushes-{uuid.uuid4().hex}")  # on every node
        self._numbers = count()
        self._node_ids: set[str] = set()  # that may hold files
        self._trainer: tuple[TrainerGroup, Receivers] | None = None
        self._announced: Sequence[PushedTensor] = ()
        self._open: _Push | None = None
        self._ended: dict[Checkpoint, set[str]] = {}  # those whose folders remain, with their tensors

    def nodes(self) -> list[WorkerLocation]:
        """A rank on each, whose GPU the receiver shares."""
        first: dict[str, WorkerLocation] = {}
        for where in self._control.fleet.locations:
            first.setdefault(where.node_id, where)
        return list(first.values())

    async def connect(self, group: TrainerGroup) -> None:
        nodes = self.nodes()
        if group.world_size != group.rank_offset + len(nodes):
            raise RequestError(
                f"`world_size` must be `rank_offset` plus {len(nodes)}, which is what /get_world_size "
                f"returns, and not {group.world_size}.",
                "init_info",
            )
        self.disconnect()
        self._node_ids |= {node.node_id for node in nodes}
        receivers = Receivers(nodes, self._seconds)
        self._trainer, self._announced = (group, receivers), ()
        await receivers.join(group)

    def disconnect(self) -> None:
        if self._trainer:
            self._trainer[1].close()
        if self._open:
            self._open.fault = self._open.fault or "The server has left the trainer's group."

    async def start(self) -> None:
        """A push that was left open is discarded."""
        if abandoned := self._take_open():
            self._ended[abandoned.checkpoint] = set()
        self._connected()
        folder = self._root / str(next(self._numbers))
        self._open = _Push(Checkpoint(str(folder), partial=True, every_parameter=True))
        if abandoned:
            await self.remove_unneeded()

    async def receive(self, tensors: Sequence[PushedTensor], source: int) -> None:
        """Without `tensors`, those of the call before come again."""
        (group, receivers), push = self._connected(), self._open
        if push is None or push.receiving or source >= group.rank_offset:
            self.disconnect()  # the trainer is sending what nobody will take
            raise RequestError(
                "Send each `update_info` after /start_weight_update, one at a time, with a `src` below "
                "`rank_offset`. The server has left the trainer's group."
            )
        self._announced = tensors = tensors or self._announced
        file = f"{next(self._numbers)}.safetensors"
        for tensor in tensors:
            if tensor.name in push.files:
                push.fault = push.fault or f"{tensor.name} was sent twice. Send each tensor once."
            push.files[tensor.name] = file
        push.receiving, fault = True, "The transfer was cut off."
        try:
            fault = await receivers.receive(Path(push.checkpoint.folder, file), tensors, source) or ""
        except RequestError as error:
            fault = str(error)
        finally:
            push.receiving, push.fault = False, push.fault or fault or None
        if push.fault:
            raise RequestError(f"The old weights stay, and the new ones are discarded. {push.fault}")

    async def finish(self) -> str | None:
        """Returns the new fingerprint. Trainers call this after a failure too, so it may only discard."""
        if (push := self._take_open()) is None:
            raise RequestError("No weight update is open. Call /start_weight_update first.")
        try:
            return await self._apply(push)
        except UnavailableError:
            self._open = self._open or push  # the trainer may try again
            raise
        finally:
            if self._open is not push:
                self._ended[push.checkpoint] = set(push.files)
            await self.remove_unneeded()

    async def remove_unneeded(self) -> None:
        """The folders that no restart would read."""
        if ended := set(self._ended):
            for checkpoint in ended.difference(await self._control.needed()) & self._ended.keys():
                del self._ended[checkpoint]
                remove_folder(checkpoint.folder, self._node_ids)

    async def close(self) -> None:
        self.disconnect()
        shutil.rmtree(self._root, ignore_errors=True)  # on this node, even if Ray has gone
        if self._node_ids and not ray_failure():
            await asyncio.wait([remove_folder(str(self._root), self._node_ids)], timeout=_REMOVAL_SECONDS)

    async def _apply(self, push: _Push) -> str | None:
        if fault := push.fault or (None if push.files else "No tensor was sent."):
            raise RequestError(f"The old weights stay, and the new ones are discarded. {fault}")
        await self._connected()[1].finish_folder(Path(push.checkpoint.folder), push.files)
        obsolete = [earlier for earlier, names in self._ended.items() if names <= push.files.keys()]
        return await self._control.update_weights(push.checkpoint, obsolete)

    def _take_open(self) -> _Push | None:
        if self._open and self._open.receiving:
            self._open.fault = "The transfer was cut off. The server has left the trainer's group."
            self.disconnect()
        push, self._open = self._open, None
        return push

    def _connected(self) -> tuple[TrainerGroup, Receivers]:
        if self._trainer is None or self._trainer[1].closed:
            raise RequestError(
                "The server is in no trainer's group. Call /init_weight_transfer_engine first."
            )
        return self._trainer
