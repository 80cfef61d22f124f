"""Commands, as the docs give them."""

import os
import re
import shlex
import subprocess
import sys

from tests.support.ray_cluster import RAY
from tests.support.server import ENVIRONMENT, PATIENCE, REPOSITORY

_PROGRAMS = {
    "python": [sys.executable],
    "ray": RAY,
    "samebits": [sys.executable, "-m", "samebits"],
    "serve": [sys.executable, "-c", "from ray.serve.scripts import cli; cli()"],
}


def documented(page, containing, replacing=None):
    """The one command of that page with those words. `replacing` maps its places to the test's own."""
    blocks = re.findall(r"```sh\n(.*?)```", (REPOSITORY / "docs" / page).read_text(), re.DOTALL)
    [line] = [line for line in "".join(blocks).replace("\\\n", " ").splitlines() if containing in line]
    words, replacing = shlex.split(line), replacing or {}
    assert replacing.keys() <= set(words), line
    program, *rest = (str(replacing.get(word, word)) for word in words)
    return [*_PROGRAMS[program], *(sys.executable if word == "python" else word for word in rest)]


def client_environment(ray):
    """With every address that one of Ray's commands would otherwise take a default for."""
    dashboard = dict.fromkeys(("RAY_API_SERVER_ADDRESS", "RAY_DASHBOARD_ADDRESS"), ray.dashboard_url)
    return os.environ | ENVIRONMENT | ray.environment | dashboard


def run(command, ray=None):
    """Gives the exit status, and all that was printed."""
    done = subprocess.run(
        command,
        cwd=REPOSITORY,
        env=client_environment(ray) if ray else os.environ | ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=PATIENCE,
    )
    return done.returncode, done.stdout
