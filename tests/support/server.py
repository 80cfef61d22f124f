"""A real `samebits serve` in a process of its own."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

REPOSITORY = Path(__file__).parents[2]
PATIENCE = 600  # seconds; a first start compiles the kernels
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",  # so that a server has no cause to connect to anything; fetch its model first
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "OMP_WAIT_POLICY": "passive",  # spinning threads are very slow on cores that they share with the tests
    "VLLM_LOGGING_LEVEL": "INFO",  # importing TRL may set ERROR, which hides the server's address
}


def wait_for(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}."
        time.sleep(0.05)
    return result


def alive(processes):
    living = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                living.append(process)
    return living


class Server:
    def __init__(self, model, *flags, environment=None, prefix=()):
        """Its Ray is embedded, unless `environment` is a standing Ray's. `prefix` precedes the command."""
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-m", "samebits", "serve", str(model), "--port", "0", *flags],
            cwd=REPOSITORY,
            env=os.environ | ENVIRONMENT | {"RAY_ADDRESS": ""} | (environment or {}),
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            # Tests that run in the background would pass on an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self.http = httpx.Client(timeout=PATIENCE, trust_env=False)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        if self.process.poll() is None:
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(60)
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        self._log.close()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def ready(self):
        def address():
            assert self.process.poll() is None, self.log
            return re.search(r"Serving .* at (http://\S+)/v1\n", self.log)

        self.url = self.http.base_url = wait_for(address, "the server")[1]
        return self

    def processes(self):
        """Everything in the server's session, so orphans count too."""
        found = []
        for process in psutil.process_iter():
            with suppress(ProcessLookupError):
                if os.getsid(process.pid) == self.process.pid:
                    found.append(process)
        return alive(found)

    def named(self, prefix):
        found = []
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                if process.name().startswith(prefix):
                    found.append(process)
        return found

    def worker(self):
        [worker] = self.named("ray::RankActor")
        return worker

    def replicas(self):
        return self.http.get("/cluster").json()["replicas"]

    def workers(self):
        return [worker for replica in self.replicas() for worker in replica["workers"]]

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def complete(self, **body):
        response = self.http.post("/v1/completions", json=body)
        assert response.status_code == 200, response.text
        return response.json()
