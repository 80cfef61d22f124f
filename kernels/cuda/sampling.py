"""Launching the sampler: one set of passes over the logits serves both the draw and the logprobs."""

import torch
from torch import Tensor

from samebits.kernels import interface
from samebits.kernels.cuda import drawing, logprobs, spans
from samebits.kernels.cuda.launch import ceil_div, launch, power_of_two
from samebits.kernels.cuda.truncation import top_k_keys

_WARPS = 8
_TWO_ROWS_A_PROCESSOR = {"num_warps": 16, "maxnreg": 64}


class Spans:
    """Rows of logits with each span's best key and, where a draw or logprobs will need them, its weights."""

    def __init__(
        self,
        logits: Tensor,
        noise: Tensor | None = None,
        truncation: interface.Truncation | None = None,
        *,
        scored: bool = False,
    ) -> None:
        rows, vocabulary = logits.shape
        grid = rows, ceil_div(vocabulary, spans.SPAN.value)
        # Two int64 keep each table aligned, and so compiled once.
        self._padded = max(power_of_two(grid[1]), 2)
        leaders, masses, shaped = torch.empty(
            (3, rows, self._padded), dtype=torch.int64, device=logits.device
        )
        self._logits, self._noise, self._masses, self._drawn_masses = logits, noise, masses, masses
        self._source = logits, logits.stride(0), vocabulary, leaders
        self._shaping: tuple[Tensor | None, ...] = None, None, None
        self._top_p = None
        launch(spans.find_leaders, grid, *self._source, self._padded, num_warps=_WARPS)
        if truncation is not None and noise is not None:
            self._shaping = truncation.temperature, truncation.min_p, top_k_keys(logits, truncation)
            self._top_p, self._drawn_masses = truncation.top_p, shaped
            tables: tuple[Tensor | None, ...] = masses if scored else None, shaped
        elif scored or noise is not None:
            tables = masses, None
        else:
            return
        launch(spans.weigh, grid, *self._source, *tables, *self._shaping, self._padded, num_warps=_WARPS // 2)

    def draw(self) -> Tensor:
        tokens = self._logits.new_empty(len(self._logits), dtype=torch.int32)
        settings = self._drawn_masses, *self._shaping, self._top_p, self._noise
        launch(
            drawing.draw,
            (len(tokens),),
            *self._source,
            *settings,
            tokens,
            self._padded,
            **_TWO_ROWS_A_PROCESSOR,
        )
        return tokens

    def logprobs(self, tokens: Tensor, count: int) -> interface.Logprobs:
        rows, logits = len(tokens), self._logits
        report = interface.Logprobs(
            logits.new_empty(rows), tokens.new_empty((rows, count)), logits.new_empty((rows, count))
        )
        launch(
            logprobs.report,
            (rows,),
            *self._source,
            self._masses,
            tokens,
            *report,
            count,
            self._padded,
            num_warps=_WARPS,
        )
        return report
