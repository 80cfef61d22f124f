"""The start that every way in shares: check and fetch the model, then start its replicas."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from samebits.cluster.http.app import Service
from samebits.cluster.router import start_router
from samebits.cluster.text.intake import Intake, load_intake
from samebits.deploy.options import Options
from samebits.workers.checkpoints.locate import locate
from samebits.workers.config import EngineConfig
from samebits.workers.models.spec import read_spec


@dataclass(frozen=True)
class Prepared:
    options: Options
    located: EngineConfig
    intake: Intake


def prepare(options: Options) -> Prepared:
    """Needs no Ray, so what can be refused is refused quickly, and a download shows its progress here."""
    config = options.engine
    folder = locate(config.model, weights=False)
    read_spec(folder)
    intake = load_intake(str(folder), options.front)
    if config.load_format != "dummy":
        folder = locate(config.model, weights=True)
    return Prepared(options, replace(config, model=str(folder)), intake)


@asynccontextmanager
async def open_service(prepared: Prepared) -> AsyncIterator[Service]:
    """Starts the replicas on the Ray that this process is connected to, and stops them on leaving."""
    async with start_router(prepared.located) as router:
        model, front = prepared.options.engine.model, prepared.options.front
        yield Service(model=model, front=front, intake=prepared.intake, router=router)
