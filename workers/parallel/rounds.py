"""How the ranks split an exchange of rows into rounds that fit a buffer."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Round(NamedTuple):
    """For each peer, a run of all the rows that this rank has for its peers, and of all that are due."""

    sent: list[slice]
    due: list[slice]


def plan_rounds(counts: NDArray[np.int64], rank: int, most: int) -> list[Round]:
    """`counts[i, j]` rows go from rank i to rank j. In a round, no rank sends or receives more than `most`.

    Every rank gets the same number of rounds from the same counts, so their collectives match.
    """
    busiest = int(max(counts.sum(0).max(), counts.sum(1).max()))
    # Each pair's rows are split evenly, and rounding can add one to a round for each peer.
    rounds = 1 if busiest <= most else -(-busiest // (most - len(counts) + 1))

    def runs(lengths: NDArray[np.int64]) -> list[list[slice]]:
        cuts = (lengths.cumsum() - lengths + np.arange(rounds + 1)[:, None] * lengths // rounds).tolist()
        return [list(map(slice, cuts[index], cuts[index + 1])) for index in range(rounds)]

    return list(map(Round, runs(counts[rank]), runs(counts[:, rank])))
