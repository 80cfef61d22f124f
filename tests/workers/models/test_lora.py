import pytest
import torch

from samebits.kernels.sets import kernel_set
from samebits.workers.models.lora import merge_lora
from tests.support import literal
from tests.support.bits import assert_same_bits, same_bits


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("rank", [1, 20])
def test_the_merge_follows_its_definition(rank, device):
    torch.manual_seed(0)
    weight, lora_a, lora_b = torch.randn(16, 24), torch.randn(rank, 24), torch.randn(16, rank)
    update = literal.linear(lora_b.bfloat16(), lora_a.bfloat16().T).float()
    expected = (weight.bfloat16().float() + update * 0.3).bfloat16()
    kernels = kernel_set(torch.device(device), invariant=True)
    assert_same_bits(merge_lora(kernels, *(x.to(device) for x in (weight, lora_a, lora_b)), 0.3), expected)
    assert not same_bits((weight + lora_b @ lora_a * 0.3).bfloat16(), expected)  # as PEFT merges
