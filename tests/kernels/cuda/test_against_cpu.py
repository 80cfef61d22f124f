"""Every GPU kernel gives the bits of its CPU twin."""

import subprocess
import sys

import pytest
import torch

from samebits.kernels.cpu.kernels import CpuKernels
from samebits.kernels.cuda.kernels import CudaKernels
from samebits.kernels.cuda.launch import Hardware
from samebits.kernels.stock.kernels import StockKernels
from tests.support.bits import same_bits
from tests.support.kernel_cases import CASES, assert_agree, experts

CPU = torch.device("cpu")


def assert_cpu_agrees(name, results):
    assert_agree(results, CASES[name](CpuKernels(CPU)))


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory):
    path = tmp_path_factory.mktemp("interpreted") / "results.pt"
    subprocess.run([sys.executable, "-m", "tests.support.triton_interpreter", path], check=True)
    return torch.load(path)


@pytest.mark.gpu
@pytest.mark.parametrize("portable", [False, True], ids=["fastest", "portable"])
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu(name, portable, monkeypatch):
    if portable:
        monkeypatch.setattr(Hardware, "has_gluon", False)
    assert_cpu_agrees(name, CASES[name](CudaKernels(torch.device("cuda"))))


@pytest.mark.gpu
def test_the_slots_of_a_large_step_are_grouped():
    assert_agree(
        *(experts(kernels, tokens=7000) for kernels in (CudaKernels(torch.device("cuda")), CpuKernels(CPU)))
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_in_the_interpreter(name, interpreted):
    assert_cpu_agrees(name, interpreted[name])


def test_the_cases_can_tell_another_arithmetic():
    case = CASES["linear, many tokens"]
    assert not same_bits(case(StockKernels(CPU))[0], case(CpuKernels(CPU))[0])
