import hashlib
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from samebits.workers.models.rope import rotary_table, softmax_scale
from samebits.workers.models.spec_reader import read_spec
from tests.support.bits import assert_same_bits, same_bits
from tests.support.checkpoints import tiny_checkpoint

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 4096}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def test_the_table_is_within_rounding_of_float64_at_every_position():
    spec = read_spec(tiny_checkpoint("qwen3"))
    angles = np.arange(163840)[:, None] * 1e6 ** (-np.arange(16) / 16)
    exact = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    # The second term is the error of the reference's own angles.
    assert (abs(rotary_table(spec, 163840).numpy() - exact) <= abs(exact) * 2**-24 + 1e-10).all()


@pytest.mark.parametrize(
    "rope",
    [
        LLAMA3 | {"factor": 32.0, "original_max_position_embeddings": 8192},
        YARN,
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.707},
        YARN | {"truncate": False, "attention_factor": 1.5, "beta_fast": 16.0, "beta_slow": 2.0},
    ],
)
def test_scaled_frequencies_are_those_of_transformers(copy_of, rope):
    folder = copy_of("llama", head_dim=128, max_position_embeddings=163840, rope_parameters=rope)
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[rope["rope_type"]](
        transformers.AutoConfig.from_pretrained(folder), "cpu"
    )
    cosines, sines = rotary_table(read_spec(folder), 2)[1]
    torch.testing.assert_close(torch.atan2(sines, cosines), frequencies, rtol=1e-5, atol=0)
    torch.testing.assert_close(torch.hypot(sines, cosines), torch.full_like(sines, amplitude))


def test_a_row_does_not_depend_on_the_length():
    spec = read_spec(tiny_checkpoint("deepseek_v3"))
    table = rotary_table(spec, 3000)
    for length in (1, 511, 513, 2048):
        assert_same_bits(rotary_table(spec, length), table[:length])
    assert not same_bits(rotary_table(replace(spec, rope=replace(spec.rope, theta=10001.0)), 3000), table)


@pytest.mark.parametrize(
    ("family", "table", "scale"),
    [
        ("llama", "243c9d440d152665", "0x1.6a09e667f3bcdp-3"),
        ("deepseek_v3", "7dcb647a7a3e1bf9", "0x1.30fde155a288ep-3"),
    ],
)
def test_every_machine_gets_these_bits(family, table, scale):
    spec = read_spec(tiny_checkpoint(family))
    assert hashlib.sha256(rotary_table(spec, 20000).numpy().tobytes()).hexdigest()[:16] == table
    assert softmax_scale(spec).hex() == scale
