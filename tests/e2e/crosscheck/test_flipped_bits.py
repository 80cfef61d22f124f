"""One flipped bit of a weight in a live worker, on servers with --cross-check."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.engine import DENSE, EXPERTS
from tests.support.faults import sitecustomize as faults
from tests.support.live_streams import LONG, Stream, all_ready, read, with_tokenizer
from tests.support.server import Server, wait_for
from tests.support.soak import EXTRAS

pytest.importorskip("ray")
pytestmark = pytest.mark.slow

BYSTANDER = LONG | {"logit_bias": {faults.FLIPPED_TOKEN: -100}}
EXPOSED = LONG | {"prompt": [5, faults.FLIPPED_TOKEN, 7], "max_tokens": 8}
NO_DIGESTS = "--weight-digest-interval", "100000"  # or one could find the bit before a check does


@contextmanager
def serving(folder, family, *flags):
    path = os.pathsep.join(filter(None, [str(Path(faults.__file__).parent), os.environ.get("PYTHONPATH")]))
    environment = {"PYTHONPATH": path, faults.FLIPS: str(folder)}
    model = with_tokenizer(family, folder / "model")
    with Server(model, "--cross-check", "1", *flags, environment=environment) as server:
        server.flip = lambda rank: (folder / str(server.replicas()[rank]["workers"][-1]["pid"])).touch()
        yield server.ready()
        assert "Traceback" not in server.log, server.log


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("three"), DENSE, "-dp", "3", *NO_DIGESTS) as server:
        yield server


def findings(server):
    """Once no check is pending."""

    def settled():
        found = server.http.get("/cluster").json()["cross_check"]
        return not found["pending"] and found

    return wait_for(settled, "the checks")


def restarts(server):
    all_ready(server)
    return [replica["restarts"] for replica in server.replicas()]


def metric(server, name, **labels):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def test_without_a_flip_every_kind_of_answer_matches(three):
    before, restarted = findings(three), restarts(three)
    extras = [*EXTRAS, {"echo": True}, {"echo": True, "max_tokens": 0}]
    for extra in extras:
        three.complete(**EXPOSED | {"max_tokens": 30} | extra)
    [plain] = three.complete(**EXPOSED | {"logprobs": None})["choices"]
    assert plain["logprobs"] is None  # though the check needs them
    answers = 1 + sum(extra.get("n", 1) for extra in extras)
    expected = before["outcomes"] | {"matched": before["outcomes"]["matched"] + answers}
    assert (findings(three)["outcomes"], restarts(three)) == (expected, restarted)


def test_a_check_costs_the_rows_that_its_answer_did(three):
    before = findings(three)["rows"]
    usage = three.complete(**EXPOSED)["usage"]
    assert findings(three)["rows"] - before == usage["total_tokens"] - 1  # the last token is never an input


def test_a_third_replica_finds_the_one_that_answered_wrongly(three):
    right, undisturbed = read(three, EXPOSED), read(three, BYSTANDER)
    before, bystander = findings(three), Stream()
    assert (before["faults"], restarts(three)) == ([], [0, 0, 0])
    three.flip(0)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read, three, BYSTANDER, bystander)
        wait_for(lambda: bystander.tokens, "the bystander")
        wrong = Stream()
        wrong.take(response := three.complete(**EXPOSED))
        assert (reading.result().choices, bystander.error, bystander.rank) == (undisturbed.choices, None, 0)
    assert wrong.choices != right.choices

    found = findings(three)
    [mismatch], [fault] = found["mismatches"], found["faults"]
    assert (mismatch["answered_by"], mismatch["at_fault"]) == (0, [0])
    request_id = response["id"].removeprefix("cmpl-")
    assert mismatch["request_id"] == request_id
    assert (fault["replica"], fault["evidence"]) == (0, "third_replica")
    assert restarts(three) == [1, 0, 0]
    assert metric(three, "samebits:replica_faults_total") == 1
    assert metric(three, "samebits:replica_faults_total", engine="0", evidence="third_replica") == 1
    assert metric(three, "samebits:cross_check_mismatch_info", request_id=request_id, at_fault="0") == 1
    [line] = [line for line in three.log.splitlines() if "Replica 0 computes wrong bits." in line]
    assert request_id in line

    again = read(three, EXPOSED)
    assert (again.choices, again.rank) == (right.choices, 0)
    assert findings(three)["outcomes"]["mismatched"] == 1


def test_of_two_replicas_the_digest_finds_the_one_that_checked_wrongly(tmp_path):
    with serving(tmp_path, DENSE, "-dp", "2", *NO_DIGESTS) as server:
        right = read(server, EXPOSED)
        assert findings(server)["outcomes"]["matched"] == 1
        server.flip(1)
        assert read(server, EXPOSED).choices == right.choices
        found = findings(server)
        [mismatch], [fault] = found["mismatches"], found["faults"]
        assert (mismatch["answered_by"], mismatch["checked_by"], mismatch["at_fault"]) == (0, 1, [1])
        assert (fault["replica"], fault["evidence"]) == (1, "self_check")
        assert "weight embedding has changed" in fault["reason"]
        assert restarts(server) == [0, 1]
        read(server, EXPOSED)
        assert findings(server)["outcomes"]["matched"] == 2


@pytest.mark.parametrize(
    ("layout", "restarted"),
    [(["--enable-expert-parallel"], [1, 1]), (["-tp", "2"], [0, 1])],
    ids=["ep", "tp"],
)
def test_the_periodic_digest_finds_a_bit_that_no_answer_depends_on(tmp_path, layout, restarted):
    with serving(tmp_path, EXPERTS, "-dp", "2", *layout, "--weight-digest-interval", "1") as server:
        right = read(server, BYSTANDER | {"max_tokens": 8})
        wait_for(lambda: min(findings(server)["digests"]) >= 2, "two digests of each replica")
        assert (findings(server)["faults"], findings(server)["outcomes"]["matched"]) == ([], 1)
        server.flip(1)
        [fault] = wait_for(lambda: findings(server)["faults"], "the fault")
        assert (fault["replica"], fault["evidence"]) == (1, "periodic_digest")
        assert restarts(server) == restarted
        assert read(server, BYSTANDER | {"max_tokens": 8}).choices == right.choices
