import pytest
import torch

from samebits.kernels.interface import GREEDY, NO_EXPERT, NO_TOKEN, Routing, Truncation
from samebits.kernels.sets import kernel_set
from tests.support.bits import assert_same_bits, same_bits
from tests.support.paged_attention import assert_rows_close

INF, NAN = torch.inf, torch.nan


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernels(request):
    torch.manual_seed(0)
    with torch.device(request.param):
        yield kernel_set(torch.device(request.param), invariant=False)


def normal(*size):
    return torch.randn(size).bfloat16()


def exact(x):
    return x.cpu().double()


def weight(kernels, *size, fp8):
    """A packed weight, and what it stands for."""
    values = normal(*size) * size[-1] ** -0.5
    if not fp8:
        return kernels.pack(values), exact(values)
    values, scales = values.to(torch.float8_e4m3fn), torch.rand(*size[:-1], -(-size[-1] // 128)) + 0.5
    matrix = kernels.pack(values, scales)
    assert matrix.values.dtype == torch.float8_e4m3fn
    return matrix, exact(values.float() * scales[..., torch.arange(size[-1]) // 128])


def gated(both):
    gate, up = both.chunk(2, -1)
    return gate * gate.sigmoid() * up


@pytest.mark.parametrize("fp8", [False, True])
def test_linear_layers(kernels, fp8):
    x, (matrix, values) = normal(5, 200), weight(kernels, 96, 200, fp8=fp8)
    assert_rows_close(kernels.linear(x, matrix), exact(x) @ values.T)
    assert_rows_close(kernels.gated_linear(x, matrix), gated(exact(x) @ values.T))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_bias_and_output_type(kernels, dtype):
    x, values, bias = normal(5, 16), normal(24, 16), normal(24)
    output = kernels.linear(x, kernels.pack(values, bias=bias), dtype)
    assert output.dtype == dtype
    assert_rows_close(output, exact(x) @ exact(values).T + exact(bias))


def test_head_linear(kernels):
    x, (matrix, values) = normal(5, 3, 48)[..., :32], weight(kernels, 3, 40, 32, fp8=False)
    expected = torch.einsum("thc,hrc->thr", exact(x), values) * 0.3
    assert_rows_close(kernels.head_linear(x, matrix, 0.3), expected)


def test_add_norm(kernels):
    x, residual, gain = normal(5, 72), normal(5, 72), normal(72)
    normed, total = kernels.add_norm(x, residual, gain, 0.5, scale=0.22)
    expected = exact(residual) + exact(x) * 0.22
    assert_rows_close(total, expected)
    assert_rows_close(normed, expected * (expected.square().mean(-1, True) + 0.5).rsqrt() * exact(gain))


def test_the_batch_shows_in_logits():
    kernels = kernel_set(torch.device("cpu"), invariant=False)  # on a GPU, it does for only some shapes
    torch.manual_seed(0)
    x, (matrix, _) = normal(300, 2048), weight(kernels, 256, 2048, fp8=False)
    alone = torch.cat([kernels.linear(row, matrix, torch.float32) for row in x[:8].split(1)])
    assert not same_bits(kernels.linear(x, matrix, torch.float32)[:8], alone)


def test_routing(kernels):
    scores = torch.tensor([[0.9, 0.1, 0.6, 0.5, 0.2, 0.3]])
    ids, weights = kernels.route((scores / scores.sum()).log(), Routing(2, scale=2.6))
    assert (ids.tolist(), weights[0].tolist()) == ([[0, 2]], pytest.approx([0.9, 0.6]))

    routing = Routing(2, "sigmoid", normalize=True, groups=3, top_groups=1, group_leaders=2)
    assert kernels.route(scores.logit(), routing)[0].tolist() == [[2, 3]]
    ids, weights = kernels.route(scores.logit(), routing, torch.tensor([0, 0, 0, 0, 0.7, 0]))
    assert (ids.tolist(), weights[0].tolist()) == ([[4, 5]], pytest.approx([0.4, 0.6]))


@pytest.mark.parametrize("fp8", [False, True])
def test_experts(kernels, fp8):
    (up, ups), (down, downs) = weight(kernels, 5, 96, 160, fp8=fp8), weight(kernels, 5, 160, 48, fp8=fp8)
    ids = torch.tensor([[4, 0], [0, 1], [3, 4], [NO_EXPERT, 0]], dtype=torch.int32)
    x, weights, shared = normal(4, 160), torch.rand(4, 2), normal(4, 160) / 4
    groups = kernels.group(ids, 5)
    outputs = kernels.expert_linear(kernels.expert_gated_linear(x, up, groups), down, groups)
    hidden = gated(torch.einsum("tc,tsrc->tsr", exact(x), ups[ids.cpu()]))
    expected = torch.einsum("tsc,tsrc->tsr", hidden, downs[ids.cpu()])
    assert_rows_close(outputs[3, 1], expected[3, 1])
    combined = (expected * exact(weights)[..., None]).sum(1) + exact(shared)
    assert_rows_close(kernels.combine(outputs, weights, shared)[:3], combined[:3])


@pytest.mark.gpu
def test_experts_replay_in_a_graph():
    kernels = kernel_set(torch.device("cuda"), invariant=False)
    x, router, up = normal(8, 64).cuda(), kernels.pack(normal(6, 64)), kernels.pack(normal(6, 32, 64))

    def layer():
        ids, weights = kernels.route(kernels.linear(x, router, torch.float32), Routing(2, groups=2))
        return kernels.combine(kernels.expert_gated_linear(x, up, kernels.group(ids, 6)), weights)

    layer()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = layer()
    x.normal_()
    graph.replay()
    assert_same_bits(replayed, layer())


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ((1.0, 0, 1.0, 0.0), [0, 1, 2, 3]),
        ((1.0, 2, 1.0, 0.0), [1, 3]),
        ((1.0, 0, 0.75, 0.0), [1, 2, 3]),
        ((1.0, 0, 1.0, 0.6), [1, 3]),
        ((1.0, 2, 0.55, 0.0), [1]),
        ((0.5, 0, 1.0, 0.6), [1]),
    ],
)
def test_truncation(kernels, settings, kept):
    logits = torch.tensor([[0.1, 0.4, 0.2, 0.3]]).log()
    [truncated] = kernels.truncate(logits, Truncation(*(torch.tensor([value]) for value in settings)))
    assert truncated.isfinite().nonzero().flatten().tolist() == kept
    assert_same_bits(truncated[kept], logits[0, kept] / settings[0])


def test_draws_follow_the_running_sum(kernels):
    noise = torch.tensor([0, int(0.24 * 2**63), int(0.26 * 2**63), 2**63 - 1, GREEDY])
    logits = torch.tensor([0, 0.25, 0, 0.5, 0.25, 0]).log().expand(5, -1)
    assert kernels.draw(logits, noise).tolist() == [1, 1, 3, 4, 3]
    assert kernels.draw(logits, None).tolist() == [3] * 5


def test_broken_rows_are_refused(kernels):
    logits = torch.tensor([[0, NAN, 1], [0, INF, 1], [-INF, -INF, -INF], [-INF, 0, 1]])
    truncation = Truncation(*(torch.full((4,), value) for value in (0.5, 1, 0.5, 0.5)))
    tokens = kernels.draw(kernels.truncate(logits, truncation), torch.zeros(4, dtype=torch.int64))
    assert tokens.tolist() == [NO_TOKEN, NO_TOKEN, NO_TOKEN, 2]
    assert kernels.logprobs(logits, tokens, 0).chosen.isnan().tolist() == [True, True, True, False]


def test_logprobs(kernels):
    logits = torch.tensor([[0.1, 0.4, 0.2, 0.3]]).log() + 7
    chosen, top_ids, top = kernels.logprobs(logits, torch.tensor([2], dtype=torch.int32), 2)
    assert top_ids.tolist() == [[1, 3]]
    assert torch.cat([chosen, top[0]]).exp().tolist() == pytest.approx([0.2, 0.4, 0.3], rel=1e-5)
