"""Where a rank sits in its cluster. Importing this does not import torch."""

from dataclasses import dataclass
from typing import Literal

LinkName = Literal["none", "h100"]


@dataclass(frozen=True)
class RankInfo:
    dp_rank: int
    tp_rank: int
    # Where the ranks of a group meet. The group's first rank listens there, on that address alone.
    host: str
    port: int
    shares_gpu: bool = False  # with the other ranks, which is for tests: it is correct, and slow
    gpu: int = 0  # among those that its process sees. The thread that builds the engine must also step it.
    gpu_reserved: bool = False  # whether the cluster has set a GPU aside for it
    rehearsal: LinkName | None = None  # for rank 0 alone: its peers are stand-ins, behind this link
