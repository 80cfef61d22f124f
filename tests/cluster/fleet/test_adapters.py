"""An adapter's name, with replicas that only record their orders."""

import asyncio
from dataclasses import replace

import httpx

from samebits.cluster.fleet.control import Control
from samebits.cluster.http.app import Frontend, create_app
from samebits.cluster.options.front import FrontOptions
from samebits.cluster.requests.intake import Intake
from tests.support.recording_cluster import Cluster, in_a_loop


class Adapted(Cluster):
    updates = ()

    async def update_weights(self, checkpoint, obsolete):
        return replace(self.router.info, fingerprint=checkpoint.folder)


@in_a_loop
async def test_a_request_for_the_base_that_waited_for_an_adapter_is_not_answered_by_it():
    cluster = Adapted(1)
    router, front = cluster.router, FrontOptions(api_key=None, enable_weight_updates=True)
    parts = {"intake": Intake(None), "router": router, "control": Control(router, cluster)}
    transport = httpx.ASGITransport(create_app(Frontend(model="base", front=front, **parts)))
    async with httpx.AsyncClient(transport=transport, base_url="http://front") as http:
        await http.post("/pause")
        waiting = asyncio.create_task(http.post("/v1/completions", json={"model": "base", "prompt": [1]}))
        while not router._waiting:
            await asyncio.sleep(0.001)
        loaded = await http.post("/v1/load_lora_adapter", json={"lora_name": "mine", "lora_path": "/mine"})
        assert loaded.json()["system_fingerprint"] == "/mine"
        await http.post("/resume")
        refusal = await waiting
    assert refusal.status_code == 404 and "Ask for 'mine'" in refusal.text
    assert not cluster.replicas[0].load
