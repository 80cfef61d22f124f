"""Ray remembers things of its first cluster for as long as the process lives."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.engine import DENSE
from tests.support.server import ENVIRONMENT, PATIENCE, REPOSITORY
from tests.support.versions import fresh_state

pytest.importorskip("ray")

SCRIPT = """
import json, sys
from tests.support.versions import state, tiny_llm

states = []
for layout in ({"tensor_parallel_size": 2}, {"data_parallel_size": 2}):
    with tiny_llm(sys.argv[1], **layout) as llm:
        llm.sleep()
        assert llm.is_sleeping()
        llm.wake_up()
        states.append(state(llm))
print(json.dumps(states))
"""


@pytest.mark.slow
def test_two_llms_of_several_ranks_open_one_after_the_other():
    folder = tiny_checkpoint(DENSE)
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, folder],
        cwd=REPOSITORY,
        env=os.environ | ENVIRONMENT | {"RAY_ADDRESS": ""},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1] == json.dumps([fresh_state(folder)] * 2)
