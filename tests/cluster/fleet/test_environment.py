import os
import subprocess
import sys
from unittest.mock import patch

import pytest

from samebits.cluster.fleet.environment import for_workers, inherit
from tests.support.server import REPOSITORY

SHARED = {"HF_TOKEN": "secret", "HF_HOME": "/models", "NCCL_IB_HCA": "mlx5", "NCCL_DEBUG": "INFO"}


def test_a_worker_gets_the_fronts_variables_and_keeps_what_describes_its_node():
    with patch.dict(os.environ, SHARED | {"NCCL_HOSTID": "front", "VLLM_API_KEY": "key"}, clear=True):
        variables = for_workers()
    assert variables == SHARED
    with patch.dict(os.environ, {"NCCL_IB_HCA": "own", "NCCL_DEBUG": "WARN"}, clear=True):
        inherit(variables)
        assert dict(os.environ) == SHARED | {"NCCL_IB_HCA": "own"}


@pytest.mark.slow
def test_the_hubs_client_is_not_imported_before_a_worker_has_its_variables():
    pytest.importorskip("ray")
    script = "import sys, samebits.cluster.fleet.actor; sys.exit('huggingface_hub' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=REPOSITORY).returncode == 0
