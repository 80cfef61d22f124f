"""The bodies of vLLM's routes for weights that are pushed over NCCL."""

import base64
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from samebits.errors import RequestError
from samebits.workers.pushes.protocol import (
    ALIGNMENT,
    CHUNK_BYTES,
    DTYPES,
    UNIQUE_ID_BYTES,
    PushedTensor,
    TrainerGroup,
)

_Size = Annotated[int, Field(ge=0, lt=2**31)]


class InitInfo(BaseModel, extra="forbid"):
    rank_offset: Annotated[int, Field(ge=1, lt=2**20)]
    world_size: int
    master_address: Annotated[str, Field(pattern=r"^[!-~]+$")] | None = None
    master_port: Annotated[int, Field(ge=1, lt=2**16)] | None = None
    nccl_unique_id_b64: str | None = None
    packed: bool = False
    packed_buffer_size_bytes: Annotated[int, Field(ge=ALIGNMENT)] = CHUNK_BYTES
    # These tune vLLM's receiver, and change nothing that is sent.
    packed_num_buffers: Any = None
    use_load_plan: Any = None
    metadata: Any = None

    def group(self) -> TrainerGroup:
        return TrainerGroup(
            rank_offset=self.rank_offset,
            world_size=self.world_size,
            rendezvous=self._rendezvous(),
            chunk_bytes=self.packed_buffer_size_bytes if self.packed else None,
        )

    def _rendezvous(self) -> tuple[str, int] | bytes:
        match self.master_address, self.master_port, self.nccl_unique_id_b64:
            case str(host), int(port), None:
                return host, port
            case None, None, str(encoded):
                with suppress(ValueError):
                    if len(unique_id := base64.b64decode(encoded, validate=True)) == UNIQUE_ID_BYTES:
                        return unique_id
        raise RequestError(
            f"Give either `master_address` and `master_port`, or {UNIQUE_ID_BYTES} bytes as "
            "`nccl_unique_id_b64`.",
            "init_info",
        )


class UpdateInfo(BaseModel, extra="forbid"):
    names: list[str] = []
    dtype_names: list[str] = []
    shapes: list[list[_Size]] = []
    src: _Size = 0

    def tensors(self) -> list[PushedTensor]:
        if not len(self.names) == len(self.dtype_names) == len(self.shapes):
            raise RequestError("`names`, `dtype_names` and `shapes` must be equally long.", "update_info")
        if unknown := set(self.dtype_names) - DTYPES.keys():
            raise RequestError(f"No weight can be {min(unknown)!r}. Send bfloat16 or float32.", "update_info")
        columns = zip(self.names, self.dtype_names, self.shapes, strict=True)
        return [PushedTensor(name, DTYPES[dtype], tuple(shape)) for name, dtype, shape in columns]


class InitBody(BaseModel, extra="forbid"):
    init_info: InitInfo


class StartBody(BaseModel, extra="forbid"):
    is_checkpoint_format: Literal[True] = True


class FinishBody(BaseModel, extra="forbid"):
    weight_version: str | None = None  # a label; the fingerprint names the weights
