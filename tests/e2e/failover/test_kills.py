"""A worker is killed or frozen while it holds a stream, and the stream does not show it."""

import itertools
import signal

import pytest

from tests.support.engine import EXPERTS, RECURRENT
from tests.support.layouts import Layout
from tests.support.live_streams import LIMITABLE, LONG, all_ready, disturb, read, with_tokenizer
from tests.support.server import Server, alive, wait_for

pytest.importorskip("ray")

# Steps of a few tokens and no prefix cache, so that a prefill lasts.
FLAGS = ["--max-num-batched-tokens", "6", "--no-enable-prefix-caching", "--replica-wait", "600"]
FLAGS += ["--hang-timeout", "4"]
PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.3, "repetition_penalty": 1.2, "n": 2}
BODIES = {
    "prefill": LONG | {"prompt": [at % 380 + 3 for at in range(1800)], "max_tokens": 8},
    "decode": LONG | PENALTIES | {"max_tokens": 150},
}
GRAMMAR = LONG | {"structured_outputs": {"regex": "([a-z]{2} [0-9] ){60}"}, "ignore_eos": False}
ONE, DP2, TP2, EP2 = Layout(), Layout(dp=2), Layout(tp=2), Layout(dp=2, experts="linear")
QUICK = [(ONE, "SIGSTOP", "prefill"), (DP2, "SIGKILL", "decode"), (EP2, "SIGKILL", "prefill")]
QUICK += [(TP2, "SIGSTOP", "decode")]
MATRIX = itertools.product((ONE, DP2, TP2, EP2), ("SIGKILL", "SIGSTOP"), ("prefill", "decode"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return with_tokenizer(EXPERTS, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(standing_ray, model, layout):
    with Server(model, *layout.flags, *FLAGS, environment=standing_ray.environment | LIMITABLE) as started:
        yield started.ready()


@pytest.fixture(scope="module")
def layout(request):
    return request.param


@pytest.fixture(scope="module")
def undisturbed():
    """Answers are the same on every layout, so each is read once, from the first server that is asked."""
    known = {}

    def answer(server, body):
        if str(body) not in known:
            known[str(body)] = read(server, body).choices
        return known[str(body)]

    return answer


@pytest.mark.parametrize(
    ("layout", "harm", "phase"),
    [case if case in QUICK else pytest.param(*case, marks=pytest.mark.slow) for case in MATRIX],
    indirect=["layout"],
    ids=str,
)
def test_a_stream_goes_on_with_the_same_bits(server, undisturbed, layout, harm, phase):
    body, beside = BODIES[phase], []
    if phase == "decode":
        text = undisturbed(server, LONG)[0].text
        stop = next(text[at : at + 4] for at in range(200, len(text)) if text[at : at + 4].isascii())
        beside = [LONG | {"stop": stop}, GRAMMAR, LONG | {"stream": False}]
    expected = [undisturbed(server, each) for each in (body, *beside)]
    assert [each[0].finish_reason for each in expected[1:]] == ["stop", "stop", "length"][: len(beside)]
    before, victims = server.replicas(), []

    def strike(holder):
        victims.append(holder[-1 if phase == "decode" else 0])  # with TP, a follower or the leader
        victims[0].send_signal(signal.Signals[harm])

    stream = disturb(server, body, phase, strike, beside=beside)
    print(f"{layout} {harm} {phase}: the longest pause was {stream.pause:.2f} s")
    assert [each.choices for each in (stream, *stream.beside)] == expected
    assert f"pid {victims[0].pid} " in server.log
    wait_for(lambda: not alive(victims), "the victim to be gone")

    all_ready(server)
    for old, new in zip(before, server.replicas(), strict=True):
        if layout == DP2 and new["rank"] == 1:  # it stood in for rank 0
            assert new["workers"] == old["workers"]
            assert new["requests_served"] == old["requests_served"] + len(expected)
        else:
            assert new["restarts"] == old["restarts"] + 1
            assert not {each["pid"] for each in new["workers"]} & {each["pid"] for each in old["workers"]}
    assert read(server, LONG | {"max_tokens": 1}).rank == 0
    assert "Traceback" not in server.log


@pytest.mark.slow
def test_a_recurrent_state_is_rebuilt_after_a_kill_in_mid_answer(standing_ray, tmp_path):
    body, model = BODIES["decode"], with_tokenizer(RECURRENT, tmp_path)
    with Server(model, "--replica-wait", "600", environment=standing_ray.environment) as server:
        expected = read(server.ready(), body).choices
        assert disturb(server, body, "decode", lambda holder: holder[0].kill()).choices == expected
