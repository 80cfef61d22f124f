"""The transport over NCCL. The trainer has a bare communicator, which torch's process groups cannot join."""

import ctypes
from ctypes import c_char_p, c_int, c_size_t, c_void_p

import torch

from samebits.errors import RequestError
from samebits.workers.pushes.protocol import UNIQUE_ID_BYTES

_UINT8, _FLOAT32, _SUM = 1, 7, 0  # of nccl.h


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * UNIQUE_ID_BYTES),)


class Nccl:
    """On the first visible GPU. A broadcast that never completes is ended by ending the process."""

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise RequestError(
                "Weights are pushed over NCCL, and this server has no GPU. Save a checkpoint, and send "
                "/update_weights its `weight_dir`."
            )
        self._library = ctypes.CDLL("libnccl.so.2")  # torch has loaded it
        self._library.ncclGetErrorString.restype = c_char_p
        self._communicator = c_void_p()

    def new_unique_id(self) -> bytes:
        """For rank 0, whose process then listens for the others."""
        identity = _UniqueId()
        self._call("ncclGetUniqueId", ctypes.byref(identity))
        return bytes(identity)

    def join(self, unique_id: bytes, rank: int, world_size: int) -> None:
        zero = torch.zeros(1, dtype=torch.float32, device="cuda")
        identity, address = _UniqueId.from_buffer_copy(unique_id), c_void_p(zero.data_ptr())
        self._call(
            "ncclCommInitRank", ctypes.byref(self._communicator), c_int(world_size), identity, c_int(rank)
        )
        # The trainer warms its communicator up with this, and waits for every rank.
        self._run("ncclAllReduce", address, address, c_size_t(1), c_int(_FLOAT32), c_int(_SUM))

    def receive(self, size: int, source: int) -> memoryview:
        torch.cuda.empty_cache()  # so that buffers of several sizes do not add up beside the engine
        buffer = torch.empty(size, dtype=torch.uint8, device="cuda")
        self.broadcast(buffer, source)
        return buffer.cpu().numpy().data

    def broadcast(self, buffer: torch.Tensor, source: int) -> None:
        address = c_void_p(buffer.data_ptr())
        self._run("ncclBroadcast", address, address, c_size_t(buffer.nbytes), c_int(_UINT8), c_int(source))

    def _run(self, collective: str, *arguments: object) -> None:
        stream, status = torch.cuda.current_stream(), c_int()
        self._call(collective, *arguments, self._communicator, c_void_p(stream.cuda_stream))
        stream.synchronize()
        self._call("ncclCommGetAsyncError", self._communicator, ctypes.byref(status))
        self._check(collective, status.value)

    def _call(self, function: str, *arguments: object) -> None:
        self._check(function, getattr(self._library, function)(*arguments))

    def _check(self, function: str, status: int) -> None:
        if status:
            raise RequestError(f"{function} failed: {self._library.ncclGetErrorString(status).decode()}.")
