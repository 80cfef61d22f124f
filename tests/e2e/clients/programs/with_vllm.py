"""What vLLM's sender does without a GPU: it shares NCCL's id, and cuts tensors into broadcasts."""

import json
import sys
from pathlib import Path

import torch
from vllm.distributed.device_communicators.pynccl_wrapper import ncclUniqueId
from vllm.distributed.utils import StatelessProcessGroup
from vllm.distributed.weight_transfer.packed_tensor import DEFAULT_PACKED_BUFFER_SIZE_BYTES, chunks

given = json.loads(sys.argv[1])
group = StatelessProcessGroup.create("127.0.0.1", given["port"], rank=0, world_size=2)
group.broadcast_obj(ncclUniqueId.from_buffer_copy(bytes(given["id"])), src=0)
group.store.wait(["read"])


def cut(sizes, chunk_bytes):
    for chunk in chunks([((size,), torch.uint8) for size in sizes], chunk_bytes):
        pieces = [(each.position, each.start, each.offset, each.end - each.start) for each in chunk.pieces]
        if chunk.sent:
            yield chunk.nbytes, [piece for piece in pieces if piece[-1]]


cuts = [list(cut(*stream)) for stream in given["streams"]]
Path("result.json").write_text(json.dumps({"default": DEFAULT_PACKED_BUFFER_SIZE_BYTES, "cuts": cuts}))
