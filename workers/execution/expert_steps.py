"""With EP, all ranks replay the same graph, or all run eagerly: their collectives must match."""

from collections.abc import Hashable
from functools import partial

import numpy as np
from torch import Tensor

from samebits.kernels.attention.base import PagedAttention, StepLayout
from samebits.workers.execution.graphs import Graphs
from samebits.workers.models.decoder import Model
from samebits.workers.parallel.experts import ExpertExchange


class ExpertSteps(Graphs):
    """A step that nothing is expected of is taken to be the same on every rank, as during the warm-up."""

    def __init__(self, model: Model, attention: PagedAttention, exchange: ExpertExchange) -> None:
        forward = partial(model.forward, attention=attention)
        super().__init__(forward, attention.capacity.tokens, attention.device)
        self._attention = attention
        attention.general = True
        self._exchange = exchange
        self._keys: dict[tuple[int, bool], Hashable] = {}  # by bucket, and by whether it only decodes
        self._expected: tuple[int, bool] | None = None
        self._key: Hashable | None = None

    def expect(self, tokens: int, *, decoding: bool) -> None:
        """The most tokens that a replica has in the next step, and whether all are decoding."""
        self._expected = tokens, decoding

    def padded(self, tokens: int, *, decoding: bool) -> int:
        most, decoding = self._expected or (tokens, decoding)
        self._expected = None
        bucket = self.bucket(most, decoding=decoding)
        self._key = None if bucket is None else self._keys[bucket, decoding]
        rows = bucket or max(tokens, 1)
        self._exchange.begin(tokens, rows, padded=bucket is not None)
        return rows

    def forward(self, token_ids: Tensor, key: Hashable | None, rows: Tensor | None = None) -> Tensor:
        # Not this rank's own key: the graph of a mixed step also serves a rank that only decodes.
        return super().forward(token_ids, self._key, rows)

    def capture(self, rows: int, key: Hashable, *, decoding: bool) -> None:
        if not self._exchange.can_pad(rows):
            return
        self._keys[rows, decoding] = key
        self._exchange.begin(rows, rows, padded=True)
        super().capture(rows, key, decoding=decoding)

    def _differs_in_a_graph(self, decoding: bool) -> bool:
        return True  # the padded exchange has yet to compile, and to make its connections

    def run_empty(self) -> None:
        rows, nothing = self.padded(0, decoding=True), np.zeros(0, np.int32)
        self._attention.begin(StepLayout(nothing, nothing, nothing, np.zeros(1, np.int32), nothing), rows)
        self.forward(self._token_ids.new_zeros(rows), None)
