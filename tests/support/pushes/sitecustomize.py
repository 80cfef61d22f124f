"""With this folder on PYTHONPATH, pushed weights come over a loopback socket in the place of NCCL."""

import socket
import struct
import sys
from importlib.util import spec_from_loader

from samebits.errors import RequestError


class SocketTransport:
    """The unique id holds the trainer's port. Like NCCL, it needs both ends to agree on each size."""

    def join(self, unique_id, rank, world_size):
        connection = socket.create_connection(("127.0.0.1", int.from_bytes(unique_id[:2])))
        connection.sendall(struct.pack("<II", rank, world_size))
        self._stream = connection.makefile("rb")

    def receive(self, size, source):
        sent = int.from_bytes(self._stream.read(8))
        if sent != size or len(data := self._stream.read(size)) != size:
            raise RequestError(f"A broadcast of {size} bytes failed.")
        return memoryview(data)


class _InPlaceOfNccl:
    def find_spec(self, name, path, target=None):
        return spec_from_loader(name, self) if name == "samebits.workers.pushes.nccl" else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.Nccl = SocketTransport


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _InPlaceOfNccl())
