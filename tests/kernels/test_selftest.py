import pytest
import torch

from samebits.kernels import selftest
from samebits.kernels.cpu.kernels import CpuKernels


class OffByOneBit(CpuKernels):
    def norm(self, x, gain, epsilon):
        out = super().norm(x, gain, epsilon)
        out.view(torch.int16)[-1, -1] ^= 1
        return out


@pytest.mark.parametrize("mla", [False, True])
def test_the_known_answers_match(kernels, mla):
    assert selftest.deviation(kernels, mla=mla, experts=True, fp8=True) is None


def test_the_known_answers_of_rarer_operations_match(kernels):
    more = "windowed_attention", "delta_rule", "activations", "mxfp4_experts"
    found = selftest.answers(kernels, mla=False, experts=False, fp8=False, more=more)
    assert [found[name] for name in more] == [selftest.KNOWN_ANSWERS[name] for name in more]


def test_stock_kernels_deviate(stock):
    found = selftest.answers(stock, mla=False, experts=True, fp8=True)
    for operation in ("linear", "fp8_linear", "experts", "sampler", "attention"):
        assert found[operation] != selftest.KNOWN_ANSWERS[operation]


def test_one_wrong_bit_is_named_and_gets_a_stable_digest(caplog):
    kernels = OffByOneBit(torch.device("cpu"))
    first, second = (selftest.deviation(kernels, mla=False, experts=False, fp8=False) for _ in range(2))
    assert first is not None
    assert first == second
    assert "other bits for: norm." in caplog.text


def test_flushing_subnormals_deviates():
    torch.set_num_threads(1)
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush subnormals")
    try:
        assert selftest.deviation(CpuKernels(torch.device("cpu")), mla=False, experts=False, fp8=False)
    finally:
        torch.set_flush_denormal(False)
