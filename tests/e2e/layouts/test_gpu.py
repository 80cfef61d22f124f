"""Ranks that share one GPU, through Ray and NCCL. The servers start together, to save the GPU's time."""

import shutil
from contextlib import ExitStack
from importlib.util import find_spec

import pytest

from tests.support.checkpoints import edit_config, tiny_checkpoint
from tests.support.engine import DENSE, EXPERTS, LATENT
from tests.support.layouts import PROMPTS, Layout, ask, check_bits, check_smoke, serve
from tests.support.live_streams import LONG, disturb, read

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("ray"), reason="needs Ray")]

DEVICE = "cuda"
LAYOUTS = {
    "tp2_dense": (DENSE, Layout(tp=2)),
    "tp2_experts": (EXPERTS, Layout(tp=2)),
    "dp2_ep": (EXPERTS, Layout(dp=2, experts="linear", routing="spread")),
}
# What FlashInfer's MLA takes.
DEEPSEEK = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_attention_heads": 16, "num_key_value_heads": 16}


@pytest.fixture(scope="module")
def servers(request, tmp_path_factory):
    """Only those of the tests that were selected."""
    deepseek = tmp_path_factory.mktemp("deepseek")
    shutil.copy(tiny_checkpoint(LATENT) / "config.json", deepseek)
    edit_config(deepseek, without=["head_dim", "qk_head_dim"], **DEEPSEEK)
    commands = {name: [tiny_checkpoint(family), *layout.flags] for name, (family, layout) in LAYOUTS.items()}
    commands["symmetric"] = [tiny_checkpoint(DENSE), "-tp", "2", "--no-invariant"]
    commands["kill"] = [tiny_checkpoint(DENSE), "-dp", "2", "--max-model-len", "2048", "--max-num-seqs", "1"]
    commands["flashinfer"] = [deepseek, *Layout(dp=2, experts="linear").flags, "--load-format", "dummy"]
    commands["flashinfer"] += ["--attention-backend", "FLASHINFER_MLA"]
    selected = " ".join(item.name for item in request.session.items if item.module is request.module)
    common = ["--device", DEVICE, "--share-gpu", "--hang-timeout", "90", "--replica-wait", "5"]
    with ExitStack() as stack:
        started = {
            name: stack.enter_context(serve(*command, *common))
            for name, command in commands.items()
            if name in selected
        }
        yield started
        for server in started.values():
            server.press_ctrl_c()


@pytest.fixture
def server(servers, request):
    [found] = [server for name, server in servers.items() if name in request.node.name]
    yield found
    print(found.log)


def replayed_graphs(server):
    return [replica["stats"]["graph_replays"] > 0 for replica in server.replicas()]


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_the_bits_of_one_rank(server, name):
    family, layout = LAYOUTS[name]
    check_bits(server, tiny_checkpoint(family), layout, DEVICE)
    assert all(replayed_graphs(server))
    check_smoke(server)


def test_without_invariance_symmetric_memory_is_used(server):
    _, fingerprint, answers = ask(server.ready(), PROMPTS)
    assert (fingerprint, len(answers)) == (None, len(PROMPTS))
    assert [worker["all_reduce"] for worker in server.workers()] == ["symm_mem"] * 2


@pytest.mark.skipif(not find_spec("flashinfer"), reason="needs FlashInfer")
def test_deepseek_with_flashinfer_mla_at_dp2_and_ep_singly_and_as_a_list(server):
    prompts = [[(11 * index + 5 * at) % 380 + 3 for at in range(1 + 3 * index)] for index in range(32)]
    rank, fingerprint, listed = ask(server.ready(), prompts)
    assert (rank, bool(fingerprint), len(set(map(str, listed)))) == (0, True, 32)
    assert [ask(server, prompt) for prompt in prompts] == [(0, fingerprint, [bits]) for bits in listed]
    assert [replica["requests_served"] for replica in server.replicas()] == [33, 0]
    assert "FLASHINFER_MLA" in server.log


def test_a_kill_in_mid_stream_changes_no_bit(server):
    body = LONG | {"max_tokens": 1500, "n": 4}  # one after another, so that it outlasts the kill
    expected = read(server.ready(), body)
    stream = disturb(server, body, "decode", lambda holder: holder[0].kill())
    assert stream.choices == expected.choices
    print(f"The client's longest pause: {stream.pause:.3f} s, against {expected.pause:.3f} s undisturbed.")
