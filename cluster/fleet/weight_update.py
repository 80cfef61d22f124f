"""Orders that every group carries out, or none: a weight update, in two phases, and sleep."""

import asyncio

from samebits.cluster.fleet.worker_group import WorkerGroup
from samebits.cluster.requests.handle import UnavailableError
from samebits.cluster.routing import wire
from samebits.errors import RequestError
from samebits.workers.messages import Checkpoint
from samebits.workers.orders import CommitWeights, Release, StageWeights, WeightOrder
from samebits.workers.sleep_levels import Part


async def update_weights(groups: list[WorkerGroup], checkpoint: Checkpoint) -> str | None:
    """The groups must owe no answers. Returns the new fingerprint, which each group that still lives has.

    If this raises, each group that still lives has the old weights.
    """
    if not groups:
        raise UnavailableError("The old weights stay: no replica is up. Try again later.")
    fingerprints = set()
    for reports in await _ask(groups, StageWeights(checkpoint)):
        if reports is None:
            raise UnavailableError("The old weights stay: a worker was lost during the check. Try again.")
        for report in reports:
            if report.refusal is not None:
                raise RequestError(report.refusal, "weights")
            fingerprints.add(report.fingerprint)
    if len(fingerprints) > 1:
        raise RequestError(
            f"The old weights stay: the replicas find different ones in {checkpoint.folder}. "
            "Give every node the same copy.",
            "weights",
        )
    if not any(await _ask(groups, CommitWeights())):
        raise UnavailableError("Every replica was lost during the write. They restart with the old weights.")
    return fingerprints.pop()


async def release(groups: list[WorkerGroup], parts: tuple[Part, ...], before: tuple[Part, ...]) -> None:
    """The groups must owe no answers. If one refuses, all go back to releasing what they did `before`."""
    for reports in await _ask(groups, Release(parts)):
        for report in reports or ():
            if report.refusal is not None:
                await _ask(groups, Release(before))
                raise UnavailableError(report.refusal)


async def _ask(groups: list[WorkerGroup], order: WeightOrder) -> list[list[wire.WeightsReport] | None]:
    return await asyncio.gather(*(group.ask(order) for group in groups))
