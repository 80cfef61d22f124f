"""The name of everything that decides an answer's bits, apart from the request."""

import hashlib
import json
import logging
from typing import Any

from samebits.kernels import arithmetic, selftest
from samebits.kernels.attention.selector import Selection
from samebits.kernels.interface import KernelSet
from samebits.workers.models.spec import ModelSpec

logger = logging.getLogger(__name__)


def fingerprint(
    kernels: KernelSet[Any], spec: ModelSpec, weights_digest: str, selection: Selection
) -> str | None:
    """Runs the self-test. None without invariance, where nothing is promised."""
    if not kernels.invariant:
        return None
    deviation = selftest.deviation(kernels, mla=spec.uses_mla, experts=spec.uses_experts, fp8=spec.uses_fp8)
    if deviation is not None:
        logger.warning(
            "This device failed the self-test: it computes other bits than the arithmetic defines. Its "
            "answers stay the same in any batch, and it gets a fingerprint of its own."
        )
    parts = [arithmetic.NAME, spec.canonical(), weights_digest, selection.fingerprint_parts(), deviation]
    return "fp_" + hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
