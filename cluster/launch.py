"""The start that every way in shares: check and fetch the model, then start its replicas."""

import logging
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing
from dataclasses import dataclass

from samebits.cluster.crosscheck.checker import CrossChecker
from samebits.cluster.fleet.control import Control
from samebits.cluster.fleet.pushes import Pushes
from samebits.cluster.fleet.supervisor import Supervisor
from samebits.cluster.http.frontend import Frontend
from samebits.cluster.options.combined import Options
from samebits.cluster.requests.intake import Intake
from samebits.cluster.requests.loading import read_model
from samebits.cluster.routing.router import Router
from samebits.errors import StartupError
from samebits.workers.models.description import ModelDescription
from samebits.workers.progress import progress

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared:
    options: Options
    description: ModelDescription
    intake: Intake


def prepare(options: Options) -> Prepared:
    """Needs no Ray, so what can be refused is refused quickly, and a download shows its progress here."""
    config = options.engine
    if config.lora_module and config.lora_module.name in options.front.served_names(config.model):
        raise StartupError("--lora-modules gives the adapter the base model's name. Choose another.")
    progress.stage = "Reading the model's configuration and tokenizer."  # unlogged: a refusal is one line
    description, intake = read_model(options)
    if config.load_format != "dummy":
        description.locate_weights()
    return Prepared(options, description, intake)


@asynccontextmanager
async def open_cluster(prepared: Prepared) -> AsyncIterator[Control]:
    """Starts the replicas on the Ray that this process is connected to, and stops them on leaving."""
    config, front, fleet = prepared.options
    with ExitStack() as stack:
        supervisor = stack.enter_context(closing(Supervisor(config, prepared.description, fleet)))
        router = Router(supervisor.replicas, await supervisor.start(), fleet, config.enable_prefix_caching)
        stack.callback(router.close)
        control = Control(router, supervisor)
        if fleet.cross_check:
            control.cross_checker = CrossChecker(router, fleet, front.max_front_memory, supervisor.restart)
            stack.callback(control.cross_checker.close)
        supervisor.keep(router)
        if config.data_parallel_size > 1 and config.invariant and fleet.invariant_routing == "rank0":
            logger.info(
                "Invariant requests go to DP rank 0. All %d replicas give the same bits, so "
                "--invariant-routing spread can use them all.",
                config.data_parallel_size,
            )
        yield control


@asynccontextmanager
async def open_frontend(prepared: Prepared) -> AsyncIterator[Frontend]:
    async with open_cluster(prepared) as control:
        config, front, fleet = prepared.options
        control.adapter = config.lora_module
        pushes = Pushes(control, fleet.weight_push_timeout)
        try:
            yield Frontend(
                model=config.model,
                front=front,
                intake=prepared.intake,
                router=control.router,
                control=control,
                pushes=pushes,
            )
        finally:
            await pushes.close()
