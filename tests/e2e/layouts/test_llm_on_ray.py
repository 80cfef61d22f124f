"""`LLM` with several ranks. Each case has a process of its own, since a process joins one Ray."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.engine import DENSE
from tests.support.layouts import one_rank
from tests.support.server import ENVIRONMENT, PATIENCE, REPOSITORY

pytest.importorskip("ray")

SCRIPT = """
import json, signal, sys, threading
import numpy, psutil
from samebits import LLM, SamplingParams
from tests.support.layouts import PARAMS, PROMPTS
from tests.support.answers import output_bits

llm = LLM(sys.argv[1], tensor_parallel_size=2, skip_tokenizer_init=True, device="cpu")
prompts = [{"prompt_token_ids": numpy.array(ids)} for ids in PROMPTS]
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(0.5, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
try:
    llm.generate(prompts, SamplingParams(max_tokens=1900, ignore_eos=True, n=100))
except KeyboardInterrupt:
    answers = [output_bits(result.outputs[0]) for result in llm.generate(prompts, SamplingParams(**PARAMS))]
children = [child.pid for child in psutil.Process().children(recursive=True)]
print(json.dumps([llm.info.fingerprint, answers, "torch" in sys.modules, children]))
"""


def run(script, *arguments):
    command, environment = (
        [sys.executable, "-c", script, *arguments],
        os.environ | ENVIRONMENT | {"RAY_ADDRESS": ""},
    )
    result = subprocess.run(
        command, cwd=REPOSITORY, env=environment, capture_output=True, text=True, timeout=PATIENCE
    )
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def test_two_ranks_give_the_bits_of_one_survive_ctrl_c_and_leave_nothing_unclosed():
    model = tiny_checkpoint(DENSE)
    fingerprint, answers, has_torch, children = run(SCRIPT, str(model))
    info, expected = one_rank(model)
    assert (fingerprint, list(map(tuple, answers)), has_torch) == (info.fingerprint, expected, False)
    assert children
    assert not [
        pid for pid in children if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"
    ]


@pytest.mark.slow
def test_one_llm_can_close_while_another_goes_on():
    script = """
import sys
from samebits import LLM, SamplingParams
options = {"data_parallel_size": 2, "skip_tokenizer_init": True, "device": "cpu"}
first, second = LLM(sys.argv[1], **options), LLM(sys.argv[1], **options)
first.close()
with second:
    print(second.generate({"prompt_token_ids": [1]}, SamplingParams(ignore_eos=True))[0].outputs[0].token_ids)
"""
    assert len(run(script, str(tiny_checkpoint(DENSE)))) == 16


def test_one_rank_imports_neither_ray_nor_the_server():
    script = """
import json, sys
from samebits import LLM
import samebits.deploy.offline.in_process
print(json.dumps(sorted({"ray", "fastapi", "pydantic", "zmq", "msgspec"} & sys.modules.keys())))
"""
    assert run(script) == []
