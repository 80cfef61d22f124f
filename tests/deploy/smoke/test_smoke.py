import re
import socket
import subprocess
import sys

import pytest

from samebits import SamebitsError
from samebits.deploy.cli.commands import main
from samebits.deploy.smoke.completions import Completion, first_difference
from samebits.deploy.smoke.endpoint import root_of
from samebits.workers.checkpoints.locate import locate
from tests.support.checkpoints import SMOLLM2
from tests.support.documented import documented, run
from tests.support.mock_server import mock_server
from tests.support.server import Server

BATCHED, NOISE, STREAMED = "single against batched", "under noise", "streamed against not"
SCORED, CACHED = "scoring against generating", "warm cache against cold"
EXTRAS = {"logprobs", "seed", "return_token_ids", "ignore_eos", "cache_salt", "top_k", "echo"}


class Table:
    def __init__(self, status, text):
        self.status, self.text = status, text
        rows = re.findall(r"^(.+?) +(pass|skip|FAIL)  +(.+)$", text, re.MULTILINE)
        self.details = {name: detail for name, _, detail in rows}
        self.passed, self.skipped, self.failed = (
            {name for name, result, _ in rows if result == wanted} for wanted in ("pass", "skip", "FAIL")
        )


@pytest.fixture
def smoke(capsys, quiet_cli):
    def against(*flags, url=None, **traits):
        with mock_server(**traits) as server:
            return Table(main(["smoke", url or server.url, *flags]), capsys.readouterr().out)

    return against


def test_the_documented_command_passes_a_faultless_server():
    with mock_server() as server:
        table = Table(
            *run(documented("guide/smoke.md", "samebits smoke", {"http://127.0.0.1:8000": server.url}))
        )
    assert table.status == 0 and len(table.passed) == 7, table.text


@pytest.mark.parametrize(
    ("fault", "check"),
    [("list", BATCHED), ("crowd", NOISE), ("stream", STREAMED), ("echo", SCORED), ("warm", CACHED)],
)
def test_one_bit_fails_the_check_that_is_meant_for_it(smoke, fault, check):
    table = smoke(faults=[fault])
    assert (table.status, table.failed) == (1, {check}), table.text
    assert re.search(r"token 3 \(id \d+\) has logprob \S+ against", table.details[check])


@pytest.mark.parametrize(
    ("traits", "skipped"),
    [
        ({"lacks": ["/health", "/v1/models", "/cluster"]}, {"routing"}),
        ({"lacks": ["lists"]}, set()),
        ({"lacks": ["seed"]}, set()),
        ({"lacks": ["cache"]}, {CACHED}),
        ({"lacks": ["stream", "echo"]}, {STREAMED, SCORED}),
        ({"ignores": ["stream", "echo"]}, {STREAMED, SCORED}),
        ({"ignores": ["return_token_ids"]}, {SCORED}),
        ({"lacks": ["ids"]}, {SCORED}),
        ({"lacks": EXTRAS}, {SCORED}),
        ({"lacks": ["/v1/completions"]}, {SCORED}),
        ({"lacks": ["text"], "vocab": 20, "context": 12}, set()),
        ({"context": 24}, set()),
        ({"faults": ["busy"]}, set()),
        ({"faults": ["wander"], "routing": "spread"}, set()),
    ],
)
def test_a_poorer_server_skips_only_what_it_cannot_answer(smoke, traits, skipped):
    table = smoke(**traits)
    assert (table.status, table.skipped, len(table.passed)) == (0, skipped, 7 - len(skipped)), table.text


@pytest.mark.parametrize(
    ("traits", "check", "detail"),
    [
        ({"lacks": EXTRAS, "faults": ["list"]}, BATCHED, "from character"),
        ({"lacks": ["logprobs"], "faults": ["list"]}, BATCHED, "token 3 is id"),
        ({"lacks": ["/v1/completions", "return_token_ids"], "faults": ["stream"]}, STREAMED, "token 3 (' t"),
        ({"lacks": ["lists"], "faults": ["crowd"]}, BATCHED, "token 3"),
        ({"ignores": ["seed"]}, BATCHED, "seeded"),
        ({"faults": ["breaks"]}, STREAMED, "The worker died."),
        ({"faults": ["wander"]}, "routing", "went to rank 0, 1"),
        ({"faults": ["wander", "mixed"], "routing": "spread"}, "routing", "fp_0, fp_1"),
        ({"faults": ["unwell"]}, "health", "503"),
        ({"faults": ["garbage"]}, "health", "not in OpenAI's format"),
        ({"lacks": ["text", "ids"]}, "health", "no text"),
        ({"key": "secret"}, "health", "--api-key"),
    ],
)
def test_a_failure_names_its_cause(smoke, traits, check, detail):
    table = smoke(**traits)
    assert table.status == 1 and check in table.failed and detail in table.details[check], table.text


def test_comparing_nothing_is_no_pass(smoke):
    table = smoke(faults=["mute"])
    assert table.status == 1 and not table.failed and "nothing could be compared" in table.text


def test_the_key_is_sent(smoke):
    assert smoke("--api_key", "secret", key="secret").status == 0


@pytest.mark.parametrize(("listening", "detail"), [(False, "Cannot connect"), (True, "silent for 0.2 s")])
def test_a_dead_or_silent_port_fails(smoke, listening, detail):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listening:
            port.listen()
        table = smoke("--timeout", "0.2" if listening else "60", url=f"127.0.0.1:{port.getsockname()[1]}")
    assert table.status == 1 and detail in table.details["health"], table.text


def test_addresses_as_people_paste_them():
    for ending in ("", "/", "/v1", "/v1/", "/v1/completions", "/v1/chat/completions", "/v1/models"):
        assert root_of(f"https://host:1/team{ending}") == "https://host:1/team"
    assert root_of(" host:8000/v1") == "http://host:8000"
    for wrong in ("", "ftp://host", "http://host:port", "http://[", "http://user:word@host"):
        with pytest.raises(SamebitsError):
            root_of(wrong)


def test_differences_that_equality_of_floats_would_miss():
    assert "-0.0" in first_difference(Completion(logprobs=[0.0]), Completion(logprobs=[-0.0]))
    assert (
        first_difference(Completion(token_ids=[5, 6]), Completion(token_ids=[5]))
        == "token 2 is id 6 against absent"
    )


def test_smoke_imports_nothing_heavy():
    script = "import sys, samebits.deploy.cli.commands, samebits.deploy.smoke.report; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"fastapi", "numba", "numpy", "ray", "tokenizers", "torch"} & set(loaded)


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--invariant", "--no-invariant"])
def test_a_real_model_on_text(capsys, quiet_cli, flag):
    locate(SMOLLM2, weights=True)
    with Server(SMOLLM2, flag, "--max-model-len", "128") as server:
        table = Table(main(["smoke", f"{server.ready().url}/v1"]), capsys.readouterr().out)
    if flag == "--invariant":
        assert table.status == 0 and len(table.passed) == 7, table.text
    else:
        assert table.status == 1 and {BATCHED, "routing"} <= table.failed, table.text
