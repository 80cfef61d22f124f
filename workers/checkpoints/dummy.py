"""Random weights that depend only on a tensor's name and an element's place in it."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from samebits.workers.checkpoints.hashing import chunks, mix_, row_keys, word_keys
from samebits.workers.checkpoints.rows import FP8, Rows, empty_like

_DEVIATION = 0.02
_FP8_DEVIATION = 64.0  # uses most of the format's range, and cannot overflow it
_MXFP4_EXPONENT = 127 - 7  # random codes have a deviation near 3
# Each 16 bits of a hashed word pick one value from a table.
_PICKS_PER_WORD = 4
_TABLE_SIZE = 1 << 16


class DummyWeights:
    """Norm gains are 1, and the rest is near N(0, 0.02). With `fp8`, every projection is FP8."""

    def __init__(self, device: torch.device, *, fp8: bool) -> None:
        self._device = device
        self._fp8 = fp8
        deviations = {torch.bfloat16: _DEVIATION, torch.float32: _DEVIATION, FP8: _FP8_DEVIATION}
        self._tables = {
            dtype: (_normal_table() * deviation).to(dtype).to(device)
            for dtype, deviation in deviations.items()
        }
        self._tables[torch.uint8] = torch.arange(_TABLE_SIZE, device=device).byte()

    def is_fp8(self, part: Rows) -> bool:
        return self._fp8 and "_proj" in part.name and part.name.endswith(".weight")

    def read(self, parts: Sequence[Rows], dtype: torch.dtype) -> Tensor:
        values = empty_like(parts, dtype, self._device)
        if parts[0].name.endswith("norm.weight"):
            return values.fill_(1)
        if parts[0].name.endswith("weight_scales"):
            return values.fill_(_MXFP4_EXPONENT)
        # Few operations take FP8, so it moves as bytes.
        moved = torch.uint8 if dtype == FP8 else dtype
        table, target = self._tables[dtype].view(moved), values.view(moved)
        rows, columns = values.shape
        starts, keys = row_keys(parts, self._device), word_keys(-(-columns // _PICKS_PER_WORD), self._device)
        for chunk in chunks(rows, len(keys), self._device):
            picks = mix_(starts[chunk, None] + keys).view(torch.int16)[:, :columns]
            indices = picks.int().bitwise_and_(_TABLE_SIZE - 1).flatten()
            torch.index_select(table, 0, indices, out=target[chunk].view(-1))
        return values

    def read_scales(self, parts: Sequence[Rows]) -> Tensor:
        scales = empty_like([part.scales for part in parts], torch.float32, self._device)
        return scales.fill_(_DEVIATION / _FP8_DEVIATION)


@cache
def _normal_table() -> Tensor:
    """Sums of 12 uniform integers, which need no libm, and their negatives: near N(0, 1), within ±6."""
    uniform = word_keys(_TABLE_SIZE // 2 * 12 // _PICKS_PER_WORD, torch.device("cpu")).view(torch.int16)
    half = uniform.view(-1, 12).sum(1).float() * (1 / (1 << 16))
    return torch.cat([half, -half])
