"""The weights digest and dummy weights."""

import pytest
import torch

from samebits.workers.checkpoints import hashing
from samebits.workers.checkpoints.digest import Digest
from samebits.workers.checkpoints.dummy import DummyWeights
from samebits.workers.checkpoints.expert_names import SEPARATE
from samebits.workers.checkpoints.rows import FP8, Rows
from samebits.workers.checkpoints.stored import StoredWeights
from tests.support.bits import assert_same_bits, same_bits
from tests.support.checkpoints import read_tensors, tiny_checkpoint, write_tensors
from tests.support.forward import load, logits, random_tokens

CPU = torch.device("cpu")
# Its rows are no whole number of words.
MATRIX = Rows.whole("a.up_proj.weight", 700, 301)
# Stored, then dummy. Recorded answers depend on these.
DIGESTS = {
    "llama": ("5bd2fa63878ab6a9", "6a8f1a82f1c54d6b"),
    "granitemoe": ("967f3425bb380e73", "a7eef316bea08526"),
    "deepseek_v3_fp8": ("a55cc27c48b7a1f9", "3250bc7342a57f4e"),
}


def digest(*shares):
    total = Digest(CPU)
    for part, values in shares:
        total.add([part], values.contiguous())
    return total.hexdigest()


def dummy(part, dtype=torch.bfloat16):
    return DummyWeights(CPU, fp8=False).read([part], dtype)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", DIGESTS)
def test_every_device_gets_these_digests(family, device):
    models = [load(tiny_checkpoint(family), dummy=dummy, device=device) for dummy in (False, True)]
    assert tuple(model.weights_digest for model in models) == DIGESTS[family]


def test_the_chunk_size_changes_nothing(monkeypatch):
    values = dummy(MATRIX)
    expected = digest((MATRIX, values))
    monkeypatch.setattr(hashing, "_CPU_CHUNK_WORDS", 1000)
    assert len(list(hashing.chunks(700, 76, CPU))) > 1
    assert_same_bits(dummy(MATRIX), values)
    assert digest((MATRIX, values)) == expected


def test_digests_of_shares_add_up():
    values = dummy(MATRIX)
    cuts = [slice(333, None), slice(1, 333, 2), slice(0, 333, 2)]
    shares = [int(digest((MATRIX[cut], values[cut])), 16) for cut in cuts]
    assert sum(shares) % 2**64 == int(digest((MATRIX, values)), 16)
    assert sum(shares[1:]) % 2**64 != int(digest((MATRIX, values)), 16)


def test_the_digest_sees_every_bit_and_where_it_is():
    part = Rows.whole("w", 3, 9)
    values = dummy(part)
    variants = [values, -values, values[[1, 0, 2]], values[:, [4, 5, 6, 7, 0, 1, 2, 3, 8]]]
    for bit in range(values.nbytes * 8):
        variants.append(values.clone())
        variants[-1].view(torch.uint8).view(-1)[bit // 8] ^= 1 << bit % 8
    digests = {digest((part, variant)) for variant in variants} | {digest((Rows.whole("v", 3, 9), values))}
    assert len(digests) == len(variants) + 1


@pytest.mark.parametrize("family", ["llama", "deepseek_v3_fp8"])
def test_the_digest_covers_every_tensor(copy_of, family):
    folder = copy_of(family)
    tensors = read_tensors(folder)
    names = [
        name for name in tensors if ".layers.0." not in name and (".experts." not in name or ".15." in name)
    ]
    digests = {load(folder, invariant=False).weights_digest}
    for name in names:
        tensors[name].view(torch.uint8).view(-1)[-1] ^= 1
        write_tensors(folder, tensors)
        digests.add(load(folder, invariant=False).weights_digest)
    assert len(digests) == len(names) + 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, FP8])
def test_dummy_rows_are_the_same_in_any_slice(dtype):
    whole = dummy(MATRIX, dtype).float()
    for cut in (slice(0, 1), slice(129, 700), slice(5, 600, 2)):
        assert_same_bits(dummy(MATRIX[cut], dtype).float(), whole[cut])
    assert not same_bits(dummy(Rows.whole("b.up_proj.weight", 700, 301), dtype).float(), whole)


def test_stored_rows_and_their_scales_are_the_same_in_any_slice():
    folder = tiny_checkpoint("qwen3_fp8")
    part = Rows.whole("model.layers.0.mlp.up_proj.weight", 320, 256)
    stored = StoredWeights(folder, CPU, experts=0, expert_namings=[SEPARATE], fp8=True)
    tensors = read_tensors(folder)
    scales = tensors[part.scales.name].repeat_interleave(128, 0)[:320]
    for cut in (slice(127, 129), slice(131, 320, 2)):
        assert_same_bits(stored.read([part[cut]], FP8).float(), tensors[part.name].float()[cut])
        assert_same_bits(stored.read_scales([part[cut]]), scales[cut])


@pytest.mark.parametrize("fp8", [False, True])
def test_dummy_matrices_are_near_normal_and_norms_are_one(fp8):
    source = DummyWeights(CPU, fp8=fp8)
    values = source.read([MATRIX], FP8 if fp8 else torch.bfloat16).float()
    values = values * (source.read_scales([MATRIX])[:, :1] if fp8 else 1) / 0.02
    assert abs(values.mean()) < 0.01 and abs(values.std() - 1) < 0.02 and abs(values.pow(4).mean() - 3) < 0.25
    assert torch.linalg.matrix_norm(values, 2) < 1.05 * (700**0.5 + 301**0.5)  # no structure
    assert (dummy(Rows.whole("model.norm.weight", 64)) == 1).all()


def test_a_dummy_fp8_model_runs():
    model = load(tiny_checkpoint("deepseek_v3_fp8"), dummy=True)
    assert model.weight_bytes == load(tiny_checkpoint("deepseek_v3_fp8")).weight_bytes
    assert 0.1 < logits(model, random_tokens(8)).std() < 1
