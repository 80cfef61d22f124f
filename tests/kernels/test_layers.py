"""Linear layers and norms: right against float64, exact against the literal page, and invariant."""

import numpy as np
import pytest
import torch

from tests.support import literal
from tests.support.bits import assert_same_bits, same_bits
from tests.support.tensors import assert_rounds_to, normal

TOKENS, ROWS, COLUMNS = 70, 176, 320
EPSILON = 1e-5


@pytest.fixture
def x(kernels):
    """A view, whose rows are not adjacent."""
    return normal(TOKENS, COLUMNS + 16).to(kernels.device)[:, :COLUMNS]


def test_linear_with_a_bias(kernels, x):
    weight, bias = normal(ROWS, COLUMNS), normal(ROWS)
    expected = x.cpu().double() @ weight.double().T + bias.double()
    assert_rounds_to(kernels.linear(x, kernels.pack(weight, bias=bias)), expected)


def test_gated_linear(kernels, x):
    weight = normal(ROWS, COLUMNS) / 8
    weight[:4] *= 100
    out = kernels.gated_linear(x, kernels.pack(weight))
    gate, up = (x.cpu().double() @ weight.double().T).chunk(2, dim=1)
    assert_rounds_to(out, torch.nn.functional.silu(gate.bfloat16().double()) * up, roundings=4)

    gate, up = np.split(literal.bf16(literal.linear(x[:1], weight)[0].numpy()), 2)
    exact = gate / np.array([literal.sigmoid_denominator(g, literal.COARSE) for g in gate]) * up
    assert_same_bits(out[0], torch.from_numpy(exact).bfloat16())


def test_head_linear(kernels, x):
    heads, weight = x.unflatten(1, (4, -1))[..., :64], normal(4, 48, 64)
    expected = torch.einsum("thc,hrc->thr", heads.cpu().double(), weight.double()) * 0.3
    assert_rounds_to(kernels.head_linear(heads, kernels.pack(weight), 0.3), expected)


def test_fp8_stays_fp8_and_equals_its_bf16_twin(kernels, x):
    codes = torch.randint(256, (ROWS, COLUMNS), dtype=torch.uint8)
    codes[1:][codes[1:] % 128 == 127] = 0
    codes[0, 0] = 127  # NaN
    values, scales = codes.view(torch.float8_e4m3fn), torch.rand(ROWS, 3) / 100
    twin = kernels.pack((values.float() * scales.repeat_interleave(128, dim=1)[:, :COLUMNS]).bfloat16())
    packed = kernels.pack(values, scales)
    assert packed.nbytes < 0.55 * twin.nbytes
    assert_same_bits(kernels.linear(x, packed, torch.float32), kernels.linear(x, twin, torch.float32))


def test_embed_gives_back_the_rows(kernels):
    table, ids = normal(ROWS, 40), torch.tensor([ROWS - 1, 0, 33, 33], dtype=torch.int32)
    assert_same_bits(kernels.embed(kernels.pack(table), ids.to(kernels.device)), table[ids])


def test_add_norm(kernels, x):
    residual, gain = normal(TOKENS, COLUMNS), normal(COLUMNS)
    normed, total = kernels.add_norm(x, residual.to(x.device), gain.to(x.device), EPSILON, 0.22)
    assert_same_bits(total, (residual.float() + x.cpu().float() * 0.22).bfloat16())
    assert_same_bits(normed, kernels.norm(total, gain.to(x.device), EPSILON))

    total = total.cpu()
    assert_rounds_to(normed, torch.rms_norm(total.double(), [COLUMNS], gain.double(), EPSILON))
    exact = [literal.rms(row, gain.float().numpy(), EPSILON) for row in total.float().numpy()]
    assert_same_bits(normed, torch.from_numpy(np.array(exact)).bfloat16())


def alone_and_together(kernels, x):
    weight = kernels.pack(normal(ROWS, COLUMNS))
    alone = torch.cat([kernels.linear(row[None], weight, torch.float32) for row in x])
    return alone, kernels.linear(x, weight, torch.float32)


def test_a_row_alone_equals_the_row_in_a_batch(kernels, x):
    assert_same_bits(*alone_and_together(kernels, x))


def test_stock_rows_depend_on_the_batch(stock):
    assert not same_bits(*alone_and_together(stock, normal(TOKENS, COLUMNS)))
