"""A trainer's end of vLLM's weight transfer, for the transport in pushes/sitecustomize.py."""

import ctypes
import os
import pickle
import socket
import struct
from datetime import timedelta
from pathlib import Path

import torch
from torch.distributed import TCPStore

from tests.support.server import PATIENCE, REPOSITORY

_PATH = [Path(__file__).with_name("pushes"), REPOSITORY, os.environ.get("PYTHONPATH")]
WITHOUT_NCCL = {"PYTHONPATH": os.pathsep.join(map(str, filter(None, _PATH)))}


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


def announce(tensors):
    return {
        "names": list(tensors),
        "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()],
        "shapes": [list(tensor.shape) for tensor in tensors.values()],
    }


def chunks_of(tensors, chunk_bytes):
    """Each broadcast's bytes, by another way than the server's: the whole stream is built and then cut."""
    contents = [x.detach().contiguous().flatten().view(torch.uint8).numpy().tobytes() for x in tensors]
    if chunk_bytes is None:
        return list(filter(None, contents))
    stream, marks, capacity = bytearray(), bytearray(), chunk_bytes // 16 * 16
    for content in contents:
        stream += content + b"?" * (-len(content) % 16)
        marks += b"x" * len(content) + b" " * (-len(content) % 16)
    starts = range(0, len(stream), capacity)
    return [stream[at : at + len(marks[at : at + capacity].rstrip())] for at in starts]


class Trainer:
    """Rank 0 of a group. It listens on loopback alone."""

    def __init__(self, world_size=2, chunk_bytes=None):
        self._world_size, self.chunk_bytes = world_size, chunk_bytes
        self._for_store, self._for_data = (socket.create_server(("127.0.0.1", 0)) for _ in range(2))
        self._for_data.settimeout(PATIENCE)
        self.unique_id = self._for_data.getsockname()[1].to_bytes(2) + bytes(range(126))
        self.port, self._connections = self._for_store.getsockname()[1], []
        self.init_info = {"master_address": "127.0.0.1", "master_port": self.port, "rank_offset": 1}
        self.init_info |= {"world_size": world_size, "packed": chunk_bytes is not None}
        self.init_info |= {"packed_buffer_size_bytes": chunk_bytes} if chunk_bytes else {}

    def meet(self):
        """The store waits for every rank, as vLLM's does. Returns the ranks that joined."""
        settings = {"timeout": timedelta(seconds=PATIENCE), "master_listen_fd": self._for_store.detach()}
        self._store = TCPStore("127.0.0.1", self.port, self._world_size, True, use_libuv=False, **settings)
        self._store.set("broadcast_from/0/0", pickle.dumps(UniqueId.from_buffer_copy(self.unique_id)))
        return self.accept()

    def accept(self):
        self._connections = [self._for_data.accept()[0] for _ in range(self._world_size - 1)]
        joined = [struct.unpack("<II", each.recv(8, socket.MSG_WAITALL)) for each in self._connections]
        assert {size for _, size in joined} == {self._world_size}
        return sorted(rank for rank, _ in joined)

    def send(self, tensors, stop_after=None):
        for chunk in chunks_of(tensors, self.chunk_bytes)[:stop_after]:
            for connection in self._connections:
                connection.sendall(len(chunk).to_bytes(8) + chunk)

    def close(self):
        self._store = None
        for each in (*self._connections, self._for_store, self._for_data):
            each.close()
