"""Getting NCCL's unique id from the trainer's TCP store."""

import pickletools
from contextlib import suppress
from datetime import timedelta

from torch.distributed import DistError, TCPStore  # type: ignore[attr-defined]

from samebits.errors import RequestError
from samebits.workers.pushes.protocol import UNIQUE_ID_BYTES

ID_KEY = "broadcast_from/0/0"  # the first object that rank 0 shares


def fetch_unique_id(host: str, port: int, world_size: int, seconds: float) -> bytes:
    try:
        # With the size, this client counts itself in. The trainer waits until all have.
        store = TCPStore(host, port, world_size, timeout=timedelta(seconds=seconds))
        return read_unique_id(store.get(ID_KEY))
    except DistError as error:
        cause = str(error).partition("\n")[0]
        raise RequestError(f"The trainer at {host}:{port} gave no NCCL id ({cause}).") from None


def read_unique_id(pickled: bytes) -> bytes:
    """Loading a pickle would run what it names, so this only lists its opcodes' arguments."""
    with suppress(ValueError):
        found = [value for _, value, _ in pickletools.genops(pickled) if isinstance(value, bytes)]
        if list(map(len, found)) == [UNIQUE_ID_BYTES]:
            return found[0]
    raise RequestError("The trainer's store holds something other than an NCCL id.")
