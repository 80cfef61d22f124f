"""The metrics that a server has with --cross-check."""

from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from samebits.cluster.crosscheck.checker import CrossChecker


class CrossCheckMetrics(Collector):
    def __init__(self, checker: CrossChecker, model_name: str) -> None:
        self._checker, self._model_name = checker, model_name

    def collect(self) -> Iterator[Metric]:
        findings, backlog = self._checker.findings, self._checker.backlog
        counter, gauge, family = CounterMetricFamily, GaugeMetricFamily, self._family
        outcomes = {(outcome,): count for outcome, count in findings.outcomes.items()}
        digests = {(rank,): count for rank, count in enumerate(findings.digests)}
        mismatches = {
            (each.request_id, each.answered_by, each.checked_by, ",".join(map(str, each.at_fault))): 1
            for each in findings.mismatches
        }
        yield family(counter, "cross_checks", "Checks that are over.", outcomes, "outcome")
        yield family(counter, "cross_check_rows", "Positions computed for checks.", {(): findings.rows})
        yield family(gauge, "cross_checks_pending", "Checks that wait or run.", {(): backlog.count})
        yield family(gauge, "cross_check_memory_bytes", "What those hold in the front.", {(): backlog.nbytes})
        yield family(counter, "weight_digests", "Digests of the weights in memory.", digests, "engine")
        faults = findings.fault_counts
        yield family(
            counter, "replica_faults", "Replicas found to be at fault.", faults, "engine", "evidence"
        )
        labels = "request_id", "answered_by", "checked_by", "at_fault"
        yield family(gauge, "cross_check_mismatch_info", "The latest mismatches.", mismatches, *labels)

    def _family(
        self,
        kind: type[CounterMetricFamily | GaugeMetricFamily],
        name: str,
        meaning: str,
        values: Mapping[Any, int],
        *labels: str,
    ) -> Metric:
        family = kind(f"samebits:{name}", meaning, labels=["model_name", *labels])
        for labelled, value in values.items():
            family.add_metric([self._model_name, *map(str, labelled)], value)
        return family
