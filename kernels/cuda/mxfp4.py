"""MXFP4 weights as a GPU holds them. Widening is most of a product's work, so their order suits it.

A matrix lies in strips of four blocks' columns. There a row has one word of exponents, and four words of
codes for each block. Word t holds what a tensor core's thread t takes: the block's columns 8p + 2t in its
lower half and the next ones in its upper half, for p from 0 to 3.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from samebits.kernels import arithmetic

STRIP = tl.constexpr(4 * arithmetic.MXFP4_BLOCK)
WORDS = tl.constexpr(STRIP.value // 8)
# Where in a half each p has its code's bits, lowest first. For p = 0 they are its value times 2^-126 in bf16.
_BITS = (6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (11, 13, 14, 10)
_TWICE = tl.constexpr(0x10001)  # puts 16 bits in both halves of an int32
_IN_PLACE = tl.constexpr(0x81C081C0 - 2**32)
_BF16_2_TO_126 = tl.constexpr(0x7E80)


def repack(codes: Tensor, exponents: Tensor) -> tuple[Tensor, Tensor]:
    """From stacks, to uint8 [stack, strips, rows, 4 * WORDS] and int32 [stack, strips, rows]."""
    missing, octets = -exponents.shape[2] % 4, torch.arange(256, device=codes.device)
    blocks = functional.pad(codes.view(*exponents.shape, 4, 4), (0, 0, 0, 0, 0, missing))
    words = blocks.new_zeros(blocks.shape[:-1], dtype=torch.int32)
    for p, places in enumerate(_BITS):
        both = (*places, *(place + 16 for place in places))
        table = torch.stack([(octets >> bit & 1) << place for bit, place in enumerate(both)]).sum(0).int()
        words |= table[blocks[..., p, :].int()]
    strips = words.view(*codes.shape[:2], -1, WORDS.value).transpose(1, 2).contiguous()
    powers = functional.pad(exponents, (0, missing)).view(torch.int32)
    return strips.view(torch.uint8), powers.mT.contiguous()


@triton.jit
def _halves(pairs: tl.tensor) -> tl.tensor:
    """The two bf16 in each int32, along a new last dimension."""
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.bfloat16, bitcast=True)


@triton.jit
def _scaled(bits: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    small = bits & _IN_PLACE
    if tl.target_info.cuda_capability_geq(9, 0):
        twice: tl.constexpr = "{ .reg .b32 value; mul.rn.bf16x2 value, $1, $2; mul.rn.bf16x2 $0, value, $3; }"
        factors = [small, _TWICE * _BF16_2_TO_126, exponents * (_TWICE << 7)]
        wide = _halves(tl.inline_asm_elementwise(twice, "=r,r,r,r", factors, tl.int32, is_pure=True, pack=1))
    else:
        powers = (exponents << 23).to(tl.float32, bitcast=True)
        wide = ((_halves(small).to(tl.float32) * 2.0**126) * powers[:, :, None]).to(tl.bfloat16)
    return wide


@triton.jit
def widen_mxfp4(words: tl.tensor, powers: tl.tensor, places: tl.tensor) -> tl.tensor:
    """From a strip's [rows, WORDS] and [rows, 1] to bf16 [rows, STRIP]. `places` numbers the words."""
    exponents = (powers >> (places // 4 * 8)) & 0xFF
    # The product lifts the sign, and the sum carries the lowest bit up beside the others.
    last = ((words >> 6) & (0x1B0 * _TWICE)) * 0x801 + 0x20 * _TWICE
    first_two = tl.join(_scaled(words, exponents), _scaled(words << 3, exponents))
    last_two = tl.join(_scaled(words << 6, exponents), _scaled(last, exponents))
    values = tl.reshape(tl.join(first_two, last_two), (words.shape[0], 4, 4, 2, 2, 2))
    return tl.reshape(tl.permute(values, (0, 1, 5, 4, 2, 3)), (words.shape[0], STRIP))


@triton.jit
def load_mxfp4(words: tl.tensor, scales: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """`rows` count through all strips of the stack."""
    places = tl.arange(0, WORDS)[None, :]
    return widen_mxfp4(
        tl.load(words + rows[:, None] * WORDS + places), tl.load(scales + rows[:, None]), places
    )
