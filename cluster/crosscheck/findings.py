"""What the checks have found, for /cluster and the metrics."""

from collections import Counter, deque
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

Outcome = Literal["matched", "mismatched", "outdated", "dropped", "failed"]
Evidence = Literal["third_replica", "self_check", "repetition", "periodic_digest"]

_KEPT = 64  # of each kind of record


@dataclass(frozen=True, kw_only=True)
class Mismatch:
    time: float
    request_id: str
    choice: int
    system_fingerprint: str | None
    answered_by: int
    checked_by: int
    difference: str
    at_fault: list[int]  # empty if nothing could tell


@dataclass(frozen=True, kw_only=True)
class Fault:
    time: float
    replica: int
    evidence: Evidence
    reason: str
    open_requests: list[str]  # they went on elsewhere, after the tokens that it had given


class Findings:
    def __init__(self, replicas: int) -> None:
        self.outcomes: dict[Outcome, int] = dict.fromkeys(get_args(Outcome), 0)
        self.rows = 0
        self.digests = [0] * replicas
        self.fault_counts = Counter(
            {(rank, each): 0 for rank in range(replicas) for each in get_args(Evidence)}
        )
        self.mismatches: deque[Mismatch] = deque(maxlen=_KEPT)
        self.faults: deque[Fault] = deque(maxlen=_KEPT)

    def add_mismatch(self, mismatch: Mismatch) -> None:
        self.outcomes["mismatched"] += 1
        self.mismatches.append(mismatch)

    def add_fault(self, fault: Fault) -> None:
        self.fault_counts[fault.replica, fault.evidence] += 1
        self.faults.append(fault)

    def describe(self) -> dict[str, Any]:
        return {
            "outcomes": dict(self.outcomes),
            "rows": self.rows,
            "digests": list(self.digests),
            "mismatches": list(map(asdict, self.mismatches)),
            "faults": list(map(asdict, self.faults)),
        }
