"""The silu in a gated product divides without a branch, which is exact only as far as it has been tried."""

import subprocess
import sys

import pytest


def differences(*arguments):
    command = [sys.executable, "-m", "tests.support.every_gate", *arguments]
    return int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_gate_gives_the_bits_of_a_divide(device):
    assert differences(device) == 0


@pytest.mark.slow
def test_without_its_last_nudge_a_gate_gives_other_bits():
    assert differences("cpu", "control") > 0
