"""Every GPU kernel compiles without a GPU, to instructions whose results IEEE 754 fixes."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import samebits.kernels.cuda
from tests.cuda.offline import SHARED_BYTES

INEXACT = re.compile(r"\S*(?:\.approx|div\.full|\.ftz)\S*")
LEFT_IN_REGISTERS = re.compile(r"wgmma\.mma_async\S* \{[^}]*\}, \{")
SLOW = pytest.mark.slow


def launched_kernels():
    for path in Path(samebits.kernels.cuda.__file__).parent.glob("*.py"):
        yield from re.findall(r" launch\(\s*(?:\w+\.)?(\w+),", path.read_text())


def may_race(ptx):
    """Whether a loop goes round with only a partial wait for a product that reads its registers."""
    for block in re.split(r"\bbra\b", ptx):
        waits = re.findall(r"wgmma\.wait_group\.sync\.aligned (\d+)", block)
        if LEFT_IN_REGISTERS.search(block) and waits and waits[-1] != "0":
            return True
    return False


@pytest.mark.parametrize("capability", [90, *(pytest.param(other, marks=SLOW) for other in (80, 89, 100))])
def test_kernels_compile_to_exact_instructions(capability, tmp_path):
    subprocess.run([sys.executable, "-m", "tests.cuda.offline", str(capability), tmp_path], check=True)
    kernels = [json.loads(path.read_text()) for path in tmp_path.iterdir()]
    control = [kernel for kernel in kernels if kernel["name"] == "careless_divide"]
    assert INEXACT.search(control[0]["ptx"])

    kernels.remove(control[0])
    assert {kernel["name"] for kernel in kernels} == set(launched_kernels())
    if capability == 90:
        assert any(may_race(kernel["ptx"].replace("aligned 0; mov", "")) for kernel in kernels)
    for kernel in kernels:
        assert not INEXACT.findall(kernel["ptx"]), kernel["name"]
        assert not may_race(kernel["ptx"]), kernel["name"]
        assert kernel["shared"] <= SHARED_BYTES[capability], kernel["name"]
