"""Two Ray nodes, each in a network namespace, joined by a veth pair and to nothing else."""

import ctypes
import os
import secrets
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest

from tests.support.ray_cluster import ray_node

HEAD, OTHER = "192.0.2.1", "192.0.2.2"  # reserved for documentation
_PORT = 6379


@dataclass
class TwoNodes:
    names: dict  # each address's namespace
    environment: dict

    def inside(self, address):
        return ["ip", "netns", "exec", self.names[address]]

    def node(self, address, cpus, gpus=0):
        """A context manager. Leaving it kills every process of the node."""
        head = ["--head", f"--port={_PORT}", "--include-dashboard=false"]
        role = head if address == HEAD else [f"--address={HEAD}:{_PORT}"]
        flags = [*role, f"--node-ip-address={address}", f"--num-cpus={cpus}", f"--num-gpus={gpus}"]
        return ray_node(self.environment, *flags, prefix=self.inside(address))

    def plug(self, state):
        _ip("-n", self.names[OTHER], "link", "set", "wire", state)

    def reach(self, server):
        """Lets this process's client talk to a server that listens inside the head's namespace."""
        server.http = httpx.Client(timeout=server.http.timeout, transport=_Inside(self.names[HEAD]))
        return server


class _Inside(httpx.HTTPTransport):
    """A socket stays in the namespace of the thread that made it."""

    def __init__(self, namespace):
        super().__init__()
        self._namespace = namespace

    def handle_request(self, request):
        with ThreadPoolExecutor(1, initializer=self._enter) as thread:
            return thread.submit(super().handle_request, request).result()

    def _enter(self):
        with Path("/run/netns", self._namespace).open() as handle:
            assert ctypes.CDLL(None).setns(handle.fileno(), 0) == 0


@contextmanager
def two_nodes():
    from samebits.cluster.runtime.embedded_ray import confinement

    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("needs root and iproute2, to make network namespaces")
    names = {address: f"samebits-{secrets.token_hex(4)}" for address in (HEAD, OTHER)}
    with ExitStack() as stack:
        for name in names.values():
            if (made := subprocess.run(["ip", "netns", "add", name], capture_output=True)).returncode:
                pytest.skip(f"cannot make a network namespace: {made.stderr.decode().strip()}")
            stack.callback(_ip, "netns", "delete", name)
        _ip("-n", names[HEAD], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[OTHER])
        for address, name in names.items():
            _ip("-n", name, "address", "add", f"{address}/30", "dev", "wire")
            _ip("-n", name, "link", "set", "wire", "up")
            _ip("-n", name, "link", "set", "lo", "up")
        # The one setting that differs from the embedded Ray's: nodes keep their addresses.
        clustered = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "RAY_ADDRESS": f"{HEAD}:{_PORT}"}
        yield TwoNodes(names, confinement() | clustered)


def _ip(*words):
    subprocess.run(["ip", *words], check=True)
