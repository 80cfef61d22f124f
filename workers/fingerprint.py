"""The name of everything that decides an answer's bits, apart from the request."""

import hashlib
import json
import logging
from collections.abc import Callable
from typing import Any

from samebits.errors import StartupError
from samebits.kernels import arithmetic, selftest
from samebits.kernels.backends.selector import Selection
from samebits.kernels.interface import KernelSet
from samebits.workers.checkpoints.digest import Digest, hexdigest
from samebits.workers.models.spec import ModelSpec
from samebits.workers.parallel.communicator import Communicator

logger = logging.getLogger(__name__)


def self_test(kernels: KernelSet[Any], spec: ModelSpec) -> str | None:
    """None if the model's operations give their known answers, and otherwise a digest of the deviation."""
    return selftest.deviation(
        kernels, mla=spec.uses_mla, experts=spec.uses_experts, fp8=spec.uses_fp8, more=_rarer_operations(spec)
    )


def fingerprinter(
    kernels: KernelSet[Any], spec: ModelSpec, selection: Selection, ranks: Communicator, deviation: str | None
) -> Callable[[Digest], str | None]:
    """`deviation` is the self-test's. All ranks call the result together. It is None without invariance."""
    if not kernels.invariant:
        return lambda digest: None
    if deviation is not None:
        logger.warning(
            "This device failed the self-test: it computes other bits than the arithmetic defines. Its "
            "answers stay the same in any batch, and it gets a fingerprint of its own."
        )

    def fingerprint(digest: Digest) -> str:
        weights_digest = _whole_digest(digest, ranks)
        parts = [arithmetic.NAME, spec.canonical(), weights_digest, selection.fingerprint_parts(), deviation]
        name = "fp_" + hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
        if len(set(ranks.gather_json(name))) > 1:
            raise StartupError(
                "The ranks would compute different bits: their devices, their versions of samebits or their "
                "copies of config.json differ. Make them the same on every node."
            )
        return name

    return fingerprint


def _rarer_operations(spec: ModelSpec) -> list[str]:
    gated = spec.output_gate or (spec.experts is not None and spec.experts.shared_gate)
    used = {
        "windowed_attention": spec.layer_specs or spec.sinks or spec.rope.fraction < 1,
        "delta_rule": spec.delta,
        "activations": gated or spec.activation.kind != "silu",
        "mxfp4_experts": spec.uses_mxfp4,
    }
    return [name for name, is_used in used.items() if is_used]


def _whole_digest(digest: Digest, ranks: Communicator) -> str:
    sums: dict[str, int] = {}
    for rank, held in enumerate(ranks.gather_json(digest.by_share())):
        if any(sums.setdefault(share, total) != total for share, total in held.items()):
            raise StartupError(
                f"Rank {rank} has loaded other weights than the ranks before it. Give every node the same "
                "copy of the model."
            )
    return hexdigest(sums.values())
