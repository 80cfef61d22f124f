"""Which part of a model a rank holds. Importing this does not import torch."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Share:
    """Part number `index` of `count`."""

    index: int = 0
    count: int = 1

    def largest(self, size: int) -> int:
        return -(-size // self.count)

    def of(self, size: int) -> slice:
        """Of `size` things in a row. If they do not divide evenly, the last parts are short."""
        step = self.largest(size)
        return slice(min(self.index * step, size), min((self.index + 1) * step, size))


WHOLE = Share()


@dataclass(frozen=True)
class Shard:
    tensor: Share = WHOLE  # of each large matrix
    # Without invariance, a block's last matrix is cut by its inputs, and the ranks' partial sums are added.
    partial_sums: bool = False
    experts: Share = WHOLE  # with EP, of the routed experts. No expert is then cut.
    round_robin: bool = False

    @property
    def spreads_experts(self) -> bool:
        return self.experts.count > 1

    def of_kv_heads(self, count: int) -> Share:
        """With more ranks than KV heads, neighbours hold the same one."""
        ranks = self.tensor.count
        return self.tensor if ranks <= count else Share(self.tensor.index * count // ranks, count)

    def experts_on(self, rank: int, count: int) -> range:
        ranks = self.experts.count
        if self.round_robin:
            return range(rank, count, ranks)
        return range(rank * count // ranks, (rank + 1) * count // ranks)


UNCUT = Shard()
