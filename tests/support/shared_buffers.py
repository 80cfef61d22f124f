"""Host memory in place of the GPUs' symmetric memory."""

from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch

from samebits.workers.parallel import peer_mapping
from samebits.workers.parallel.peer_buffers import PeerBuffers

SMALL_BUFFER = 1 << 16  # so that a tiny model's larger steps do not fit


class HostBuffers(PeerBuffers):
    """`everyones` are all the ranks' buffers, and `meet` is a barrier with a timeout."""

    def __init__(self, everyones, index, meet=None):
        super().__init__(everyones[index], index, len(everyones))
        self._everyones, self._meet = everyones, meet

    def write(self, x, start, stride, wanted=None):
        octets = x.contiguous().view(torch.uint8).expand(self.size, -1, -1)
        for rank, (buffer, rows) in enumerate(zip(self._everyones, octets, strict=True)):
            chosen = slice(None) if wanted is None else wanted[rank] >= 0
            buffer.as_strided(rows.shape, (stride, 1), start)[chosen] = rows[chosen]

    def exchange(self, x, start, stride, wanted=None):
        self.write(x, start, stride, wanted)
        self.barrier()

    def barrier(self):
        self._meet(self.timeout)


class SpoilingBuffers(HostBuffers):
    """Fills a gather's result with NaN at the first moment when a fast peer could overwrite it."""

    writes = 0

    def write(self, x, start, stride, wanted=None):
        super().write(x, start, stride, wanted)
        self.writes += 1
        if wanted is None:
            self.own.view(2, -1)[int(start < len(self.own) // 2)] = 255


@contextmanager
def in_shared_files(folder, kind=SpoilingBuffers):
    """For a rank's process. Gives the list of the buffers that it maps."""
    mapped = []

    def map_buffers(hosts, device):
        ranks = hosts.gather_json(torch.distributed.get_rank())
        paths = [Path(folder) / f"{len(mapped)}-{rank}" for rank in ranks]
        paths[hosts.index].write_bytes(bytes(SMALL_BUFFER))
        hosts.gather_json(None)
        everyones = [torch.from_file(str(path), True, SMALL_BUFFER, dtype=torch.uint8) for path in paths]
        mapped.append(kind(everyones, hosts.index, lambda timeout: hosts.gather(torch.zeros(1))))
        return mapped[-1]

    with patch.multiple(peer_mapping, can_map=lambda device: True, map_buffers=map_buffers):
        yield mapped
