"""With this folder on PYTHONPATH, pushed weights come over a loopback socket in the place of NCCL."""

import socket
import struct
import sys
from importlib.util import spec_from_loader

from samebits.errors import RequestError


class SocketTransport:
    """The unique id holds the trainer's port. Like NCCL, it needs both ends to agree on each size."""

    def new_unique_id(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        return self._listener.getsockname()[1].to_bytes(2) + bytes(126)

    def join(self, unique_id, rank, world_size):
        if rank == 0:
            self._peer = self._listener.accept()[0]
            assert struct.unpack("<II", self._peer.recv(8, socket.MSG_WAITALL)) == (1, world_size)
            return
        connection = socket.create_connection(("127.0.0.1", int.from_bytes(unique_id[:2])))
        connection.sendall(struct.pack("<II", rank, world_size))
        self._stream = connection.makefile("rb")

    def receive(self, size, source):
        sent = int.from_bytes(self._stream.read(8))
        if sent != size or len(data := self._stream.read(size)) != size:
            raise RequestError(f"A broadcast of {size} bytes failed.")
        return memoryview(data)

    def broadcast(self, buffer, source):
        self._peer.sendall(buffer.nbytes.to_bytes(8) + buffer.numpy().tobytes())


class _InPlaceOfNccl:
    def find_spec(self, name, path, target=None):
        return spec_from_loader(name, self) if name == "samebits.workers.pushes.nccl" else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.Nccl = SocketTransport


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _InPlaceOfNccl())
