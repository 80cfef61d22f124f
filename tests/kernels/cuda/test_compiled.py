"""Every GPU kernel compiles without a GPU, to instructions whose results IEEE 754 fixes."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import samebits.kernels.cuda
from samebits.kernels.cuda.launch import Hardware
from tests.support.triton_offline import SHARED_BYTES

INEXACT = re.compile(r"\S*(?:\.approx|div\.full|\.ftz)\S*")
LEFT_IN_REGISTERS = re.compile(r"wgmma\.mma_async\S* \{[^}]*\}, \{")
SLOW = pytest.mark.slow


def launched_kernels(has_gluon):
    paths = Path(samebits.kernels.cuda.__file__).parent.rglob("*.py")
    source = "".join(path.read_text() for path in paths if has_gluon or path.parent.name != "hopper")
    # Attention's kernels go through a local `run`, which launches its argument.
    return set(re.findall(r" (?:launch|run)\(\s*(?:\w+\.)?(\w+),", source)) - {"kernel"}


def may_race(ptx):
    """Whether a loop goes round with only a partial wait for a product that reads its registers."""
    for block in re.split(r"\bbra\b", ptx):
        waits = re.findall(r"wgmma\.wait_group\.sync\.aligned (\d+)", block)
        if LEFT_IN_REGISTERS.search(block) and waits and waits[-1] != "0":
            return True
    return False


@pytest.mark.parametrize(
    ("capability", "form"),
    [(90, "fastest"), *(pytest.param(other, "portable", marks=SLOW) for other in (80, 89, 90, 100))],
)
def test_kernels_compile_to_exact_instructions(capability, form, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "tests.support.triton_offline", str(capability), tmp_path, form], check=True
    )
    kernels = [json.loads(path.read_text()) for path in tmp_path.iterdir()]
    control = [kernel for kernel in kernels if kernel["name"] == "careless_divide"]
    assert INEXACT.search(control[0]["ptx"])

    kernels.remove(control[0])
    has_gluon = form == "fastest" and Hardware(capability, 0, 0).has_gluon
    assert {kernel["name"] for kernel in kernels} == launched_kernels(has_gluon)
    if capability == 90:
        drained = [kernel["ptx"] for kernel in kernels if kernel["name"] in ("_dense", "_grouped")]
        assert any(may_race(ptx.replace("aligned 0; mov", "")) for ptx in drained)
    for kernel in kernels:
        assert not INEXACT.findall(kernel["ptx"]), kernel["name"]
        # That one branches between a partial wait and the full one, which holds the weights' registers.
        assert kernel["name"] == "_prefill_heads" or not may_race(kernel["ptx"]), kernel["name"]
        assert kernel["shared"] <= SHARED_BYTES[capability], kernel["name"]
