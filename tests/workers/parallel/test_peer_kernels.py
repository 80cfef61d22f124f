import json
import os
import re
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


def without_a_gpu(module="peer_kernels", *arguments, **variables):
    command = [sys.executable, "-m", f"tests.support.{module}", *arguments]
    return json.loads(subprocess.check_output(command, env=os.environ | variables))


def test_each_compiles_once_for_all_sizes_and_the_write_moves_16_bytes_at_a_time():
    kernels = without_a_gpu()
    assert [name for name, _ in kernels] == ["_write", "_write", "_note_time", "_wait"]
    for _, ptx in kernels[:2]:
        assert set(re.findall(r"st\.global\S*", ptx)) == {"st.global.L1::evict_last.L2::cache_hint.v4.b32"}
        order = "griddepcontrol.wait", "ld.global.v4", "st.global", r"release\.add", r"ld\S*acquire"
        places = [re.search(each, ptx).start() for each in order]
        assert places == sorted(places)
    assert all("%globaltimer" in ptx and "griddepcontrol" not in ptx for _, ptx in kernels[2:])


def test_in_the_interpreter_the_write_puts_each_byte_where_it_belongs():
    from_expected, from_nothing = zip(*without_a_gpu(TRITON_INTERPRET="1"), strict=True)
    assert not any(from_expected) and all(from_nothing)


def test_in_the_interpreter_two_ranks_wait_for_each_others_signals():
    found = without_a_gpu("signalling_ranks", TRITON_INTERPRET="1")
    assert found == {"wrong": [0, 0], "raised": [0, 0]}


def test_control_without_signals_a_rank_reads_before_the_other_has_written():
    assert any(without_a_gpu("signalling_ranks", "--no-signals", TRITON_INTERPRET="1")["wrong"])
