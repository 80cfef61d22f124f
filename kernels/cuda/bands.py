"""The order of a dense product's tiles."""

import triton
import triton.language as tl


@triton.jit
def locate_tile(
    tile: tl.tensor, token_count: tl.tensor, width: tl.tensor, BAND: tl.constexpr, FORM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Its first token and its first output. Tiles go in bands BAND high, so that they share the L2 cache."""
    band_tiles = BAND * tl.cdiv(width, FORM.outputs)
    band_start = tile // band_tiles * BAND
    band_height = tl.minimum(tl.cdiv(token_count, FORM.tokens) - band_start, BAND)
    in_band = tile % band_tiles
    return (band_start + in_band % band_height) * FORM.tokens, in_band // band_height * FORM.outputs
