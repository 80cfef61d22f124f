"""Prometheus metrics and the log's line of throughput. They read the answers, and cost a token nothing."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from samebits.cluster.http.budget import MemoryBudget
from samebits.cluster.requests.answer import Answer
from samebits.cluster.routing.router import Router
from samebits.workers.messages import EngineStats

logger = logging.getLogger(__name__)

LOG_SECONDS = 10.0
_SECONDS = [step * 10.0**power for power in range(-3, 4) for step in (1, 2.5, 5)]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
_REFUSALS = (400, 401, 404, 405, 408, 413, 429, 500, 503)
# vLLM's name for a field of `EngineStats`, what it means, and the field.
_OF_A_REPLICA: list[tuple[type[GaugeMetricFamily | CounterMetricFamily], str, str, str]] = [
    (GaugeMetricFamily, "num_requests_running", "Answers in the batch.", "running"),
    (GaugeMetricFamily, "num_requests_waiting", "Answers that wait for a place in it.", "waiting"),
    (CounterMetricFamily, "num_preemptions", "Answers set aside for want of blocks.", "preemptions"),
    (CounterMetricFamily, "spec_decode_num_draft_tokens", "Tokens drafted.", "drafted_tokens"),
    (CounterMetricFamily, "spec_decode_num_accepted_tokens", "Drafted tokens kept.", "accepted_tokens"),
]


class Metrics:
    """It belongs to the router's event loop."""

    def __init__(self, router: Router, budget: MemoryBudget, model_name: str, log: bool) -> None:
        self._router = router
        self._budget = budget
        self._model_name = model_name
        self._log = log
        self._next_line: asyncio.TimerHandle | None = None
        self._open: dict[int, list[Answer]] = {}
        self._closed = (0, 0, 0)  # prompt, cached and generated tokens of the answers that are over
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)

        def histogram(name: str, meaning: str, buckets: list[float] | list[int]) -> Histogram:
            family = Histogram(f"vllm:{name}", meaning, ["model_name"], registry=registry, buckets=buckets)
            return family.labels(model_name)

        self._first_token = histogram("time_to_first_token_seconds", "From arrival to a token.", _SECONDS)
        self._latency = histogram("e2e_request_latency_seconds", "From arrival to the end.", _SECONDS)
        self._decode = histogram("request_decode_time_seconds", "From the first token to the last.", _SECONDS)
        self._pace = histogram("request_time_per_output_token_seconds", "An answer's mean pace.", _SECONDS)
        self._prompt_length = histogram("request_prompt_tokens", "Tokens in a prompt.", _TOKENS)
        self._answer_length = histogram("request_generation_tokens", "Tokens in an answer.", _TOKENS)
        labels = ["model_name", "finished_reason"]
        ended = Counter("vllm:request_success", "Answers that are over.", labels, registry=registry)
        self._ended = {why: ended.labels(model_name, why) for why in ("stop", "length", "abort", "error")}

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"samebits:{name}", meaning, ["model_name", *labels], registry=registry)

        refusals = counter("refusals", "Requests that got an error's status.", "status")
        self._refusals = {status: refusals.labels(model_name, status) for status in _REFUSALS}
        self.pauses = counter("pauses", "Calls of /pause.").labels(model_name)
        updates = counter("weight_updates", "Weight updates that are over.", "outcome")
        self._updates = {why: updates.labels(model_name, why) for why in ("applied", "failed")}

    def register(self, collector: Collector) -> None:
        self._registry.register(collector)

    def count_response(self, status: int) -> None:
        if status in self._refusals:
            self._refusals[status].inc()

    @contextmanager
    def weight_update(self) -> Iterator[None]:
        with self._updates["failed"].count_exceptions():
            yield
        self._updates["applied"].inc()

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    @contextmanager
    def watch(self, answers: list[Answer], arrived: float) -> Iterator[None]:
        if self._log and self._next_line is None:
            self._plan_line()
        self._open[id(answers)] = answers
        try:
            yield
        finally:
            del self._open[id(answers)]
            self._closed = _plus(self._closed, answers)
            for answer in answers:
                self._record(answer, arrived)

    def collect(self) -> Iterator[Metric]:
        """What Prometheus reads at a scrape."""
        prompt, cached, generated = self._tokens()
        router, stats = self._router, self._router.stats()
        for name, meaning, count in (
            ("vllm:prompt_tokens", "Prompt tokens of the answers that have begun.", prompt),
            ("vllm:generation_tokens", "Tokens generated.", generated),
            ("vllm:prefix_cache_queries", "Prompt tokens looked for in the prefix cache.", prompt),
            ("vllm:prefix_cache_hits", "Prompt tokens found there.", cached),
            ("samebits:failovers", "Requests that moved to another replica.", router.failovers),
            ("samebits:replica_restarts", "Replicas started again.", router.restarts),
        ):
            counter = CounterMetricFamily(name, meaning, labels=["model_name"])
            counter.add_metric([self._model_name], count)
            yield counter
        for kind, name, meaning, statistic in _OF_A_REPLICA:
            family = kind(f"vllm:{name}", meaning, labels=["model_name", "engine"])
            for rank, its_stats in stats.items():
                family.add_metric([self._model_name, str(rank)], getattr(its_stats, statistic))
            yield family
        use = GaugeMetricFamily("vllm:kv_cache_usage_perc", "1 is full.", labels=["model_name", "engine"])
        for rank, its_stats in stats.items():
            use.add_metric([self._model_name, str(rank)], self._cache_use(its_stats))
        yield use
        budget = self._budget
        for name, meaning, value in (
            ("replicas_ready", "Replicas that serve.", len(stats)),
            ("paused", "1 while /pause is in force.", router.paused),
            ("updating_weights", "1 while a weight update holds requests back.", router.updating),
            ("front_memory_bytes", "Charged to open requests.", budget.used),
            ("front_memory_limit_bytes", "--max-front-memory.", budget.limit),
            ("requests_waiting_for_memory", "Requests that wait for room in it.", len(budget.waiting)),
        ):
            gauge = GaugeMetricFamily(f"samebits:{name}", meaning, labels=["model_name"])
            gauge.add_metric([self._model_name], value)
            yield gauge
        labels = ["model_name", "system_fingerprint"]
        weights = GaugeMetricFamily("samebits:weights_info", "The weights that are served.", labels=labels)
        weights.add_metric([self._model_name, router.info.fingerprint or ""], 1)
        yield weights

    def _cache_use(self, stats: EngineStats) -> float:
        return max(1 - stats.free_blocks / self._router.info.cache_blocks, 0)

    def _tokens(self) -> tuple[int, int, int]:
        return _plus(self._closed, [answer for answers in self._open.values() for answer in answers])

    def _record(self, answer: Answer, arrived: float) -> None:
        self._ended[answer.finish_reason or "abort"].inc()
        if answer.token_ids:
            self._first_token.observe(answer.first_heard - arrived)
        if answer.finish_reason in ("stop", "length"):
            count, decoding = len(answer.token_ids), answer.last_heard - answer.first_heard
            self._latency.observe(answer.last_heard - arrived)
            self._decode.observe(decoding)
            self._prompt_length.observe(len(answer.prompt.token_ids))
            self._answer_length.observe(count)
            if count > 1:
                self._pace.observe(decoding / (count - 1))

    def _plan_line(self) -> None:
        loop = asyncio.get_running_loop()
        self._next_line = loop.call_later(LOG_SECONDS, self._write_line, time.monotonic(), self._tokens())

    def _write_line(self, since: float, before: tuple[int, int, int]) -> None:
        """An idle server writes none."""
        seconds, stats = time.monotonic() - since, self._router.stats().values()
        prompt, cached, generated = (now - then for now, then in zip(self._tokens(), before, strict=True))
        logger.info(
            "%.1f prompt tokens/s (%.0f%% cached), %.1f generated tokens/s, %d running, %d waiting, "
            "cache %.0f%% full.",
            prompt / seconds,
            100 * cached / max(prompt, 1),
            generated / seconds,
            sum(each.running for each in stats),
            sum(each.waiting for each in stats),
            100 * max(map(self._cache_use, stats), default=0),
        )
        self._next_line = None
        if self._open:
            self._plan_line()


def _plus(tokens: tuple[int, int, int], answers: list[Answer]) -> tuple[int, int, int]:
    prompt, cached, generated = tokens
    for answer in answers:
        if answer.first_heard:
            prompt += len(answer.prompt.token_ids)
            cached += answer.cached_tokens
            generated += len(answer.token_ids)
    return prompt, cached, generated
