"""The documented `serve run`, on loopback. By itself: `python -m tests.support.ray_serve NAME=VALUE...`."""

import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import yaml

from tests.support.documented import client_environment, documented, run
from tests.support.ray_cluster import free_port, start_standing_ray
from tests.support.server import PATIENCE, REPOSITORY, wait_for

CONFIG = "deploy/serve.yaml"


class RayServe:
    """It runs the repository's YAML, but for the port and the arguments."""

    def __init__(self, ray, folder):
        self._ray, self._port = ray, free_port()
        self._config, self._log = folder / "serve.yaml", folder / "serve.log"
        self.url = f"http://127.0.0.1:{self._port}"
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False)

    def start(self, arguments):
        self._write(arguments)
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                documented("guide/deployment.md", f"serve run {CONFIG}", {CONFIG: self._config}),
                cwd=REPOSITORY,
                env=client_environment(self._ray),
                stdout=log,
                stderr=subprocess.STDOUT,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    def deploy(self, arguments):
        self._write(arguments)
        status, log = run(
            documented("guide/deployment.md", "serve deploy d", {CONFIG: self._config}), self._ray
        )
        assert status == 0, log

    def _write(self, arguments):
        config = yaml.safe_load((REPOSITORY / CONFIG).read_text())
        assert config["http_options"]["host"] == "127.0.0.1"
        config["http_options"]["port"] = self._port
        config["applications"][0]["args"] |= arguments
        self._config.write_text(yaml.safe_dump(config))

    def application(self):
        """What `serve status` shows."""
        assert self._process.poll() is None, self._log.read_text()
        token = {"Authorization": f"Bearer {self._ray.environment['RAY_AUTH_TOKEN']}"}
        response = self.http.get(f"{self._ray.dashboard_url}/api/serve/applications/", headers=token)
        return response.json()["applications"].get("samebits", {}) if response.is_success else {}

    def front(self, other_than=None):
        """Waits until one is serving."""

        def serving():
            application = self.application()
            assert application.get("status") != "DEPLOY_FAILED", application
            for replica in application.get("deployments", {}).get("samebits", {}).get("replicas", []):
                if replica["state"] == "RUNNING" and replica["pid"] != (other_than and other_than.pid):
                    with suppress(httpx.TransportError):
                        return self.http.get("/health").is_success and psutil.Process(replica["pid"])
            return None

        return wait_for(serving, "Ray Serve")

    def workers(self):
        replicas = self.http.get("/cluster").json()["replicas"]
        return [psutil.Process(worker["pid"]) for replica in replicas for worker in replica["workers"]]

    def press_ctrl_c(self):
        self._process.send_signal(signal.SIGINT)
        try:
            self._process.wait(PATIENCE)
        finally:
            self._process.kill()


@contextmanager
def ray_serve(ray, **arguments):
    with tempfile.TemporaryDirectory() as folder:
        application = RayServe(ray, Path(folder))
        application.start(arguments)
        try:
            yield application
        finally:
            application.http.close()
            application.press_ctrl_c()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    given = dict(word.split("=", 1) for word in sys.argv[1:])
    with start_standing_ray(gpus=None) as ray, ray_serve(ray, **given) as application:
        application.front()
        print(f"Serving through Ray Serve at {application.url}/v1", flush=True)
        signal.pause()
