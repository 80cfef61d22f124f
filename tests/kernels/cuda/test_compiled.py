"""Every GPU kernel compiles without a GPU, to instructions whose results IEEE 754 fixes."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import samebits.kernels.cuda
from samebits.kernels.cuda.launch import Hardware
from tests.support.machine_code import overtaken_loads, overwritten_operands
from tests.support.triton_offline import SHARED_BYTES

INEXACT = re.compile(r"\S*(?:\.approx|div\.full|\.ftz)\S*")
# This has loads under way when it frees a buffer, but from the next one, or from what TMA does not write.
READS_AHEAD = {"_by_warps"}
SLOW = pytest.mark.slow


def launched_kernels(has_gluon):
    paths = Path(samebits.kernels.cuda.__file__).parent.rglob("*.py")
    source = "".join(path.read_text() for path in paths if has_gluon or path.parent.name != "hopper")
    # Attention's kernels go through a method `_run`, which launches its argument.
    return set(re.findall(r"(?: launch|\._run)\(\s*(?:\w+\.)?(\w+),", source)) - {"kernel"}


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
    for kernel in kernels:
        assert not INEXACT.findall(kernel["ptx"]), kernel["name"]
        assert kernel["shared"] <= SHARED_BYTES[capability], kernel["name"]
    if capability == 90:
        assert_no_races([(kernel["name"], kernel["sass"]) for kernel in kernels if "sass" in kernel])


def assert_no_races(kernels):
    for name, sass in kernels:
        assert not overwritten_operands(sass), name
        assert name in READS_AHEAD or not overtaken_loads(sass), name
    # The controls: the same code without its waits, and with a load before each arrival.
    assert any(overwritten_operands(sass.replace("DEPBAR.LE gsb0, 0x0", "NOP")) for _, sass in kernels)
    arrival = "SYNCS.ARRIVE.TRANS64.A1T0"
    careless = [sass.replace(arrival, f"LDS R254, [RZ] ;\n/*0000*/ {arrival}") for _, sass in kernels]
    assert all(overtaken_loads(sass) for sass in careless if arrival in sass)
    assert any(arrival in sass for sass in careless) or "_by_warps" not in dict(kernels)
