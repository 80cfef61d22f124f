"""torch.compile, with inductor and with no graph break."""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend

from tests.support.bits import assert_same_bits, same_bits
from tests.support.engine import DENSE, LATENT
from tests.support.rollouts import random_tokens, tiny_model

aten = torch.ops.aten
VIEWS = {aten.view, aten.slice, aten.transpose, aten.detach, aten.alias}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    # Inductor's caches of whole graphs do not notice a change in an operator's backward pass.
    with torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1):
        yield


def some_batch(model, *lengths):
    return model.pack(random_tokens(*lengths), random_tokens(*lengths[::-1]), temperature=0.7)


def gradients_of(model, logprobs):
    return torch.cat(
        [grad.flatten() for grad in torch.autograd.grad(logprobs.sum(), list(model.parameters()))]
    )


@pytest.mark.parametrize(
    ("family", "device"), [(DENSE, "cpu"), pytest.param(LATENT, "cuda", marks=pytest.mark.gpu)]
)
def test_inductor_keeps_the_bits(family, device):
    model = tiny_model(family, device=device)
    batch = some_batch(model, 40, 7)
    # This pass needs no generated code, so skip the slow trial of which vector instructions compile.
    compiled = torch.compile(model, fullgraph=True, options={"cpp.vec_isa_ok": False})
    assert_same_bits(compiled(batch).detach(), model(batch).detach())


@pytest.mark.slow
@pytest.mark.parametrize("family", [DENSE, "granitemoe", LATENT])
def test_one_graph_serves_batches_of_two_shapes_in_both_passes(family):
    model, counter = tiny_model(family), CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for batch in (some_batch(model, 40, 7), some_batch(model, 3, 140, 12)):
        for value in vars(batch).values():
            if isinstance(value, torch.Tensor):  # Otherwise it takes a second compilation to find this out.
                torch._dynamo.mark_dynamic(value, 0)
        expected, found = model(batch), compiled(batch)
        assert_same_bits(found.detach(), expected.detach())
        eager, fused = gradients_of(model, expected), gradients_of(model, found)
        assert (fused - eager).norm() <= 0.02 * eager.norm()
    assert counter.frame_count == 1


def test_the_compiler_sees_no_arithmetic_in_the_forward_pass():
    """Granite has the most of it outside the kernels."""
    seen = set()

    def record(graph, inputs):
        seen.update(
            node.target for node in graph.graph.nodes if isinstance(node.target, torch._ops.OpOverload)
        )
        return graph

    model = tiny_model("granitemoe")
    with torch.no_grad():
        torch.compile(model, backend=aot_autograd(fw_compiler=record), fullgraph=True)(
            some_batch(model, 4, 7)
        )
    assert torch.ops.samebits.scale_rows.default in seen
    assert {op.overloadpacket for op in seen if op.namespace != "samebits"} <= VIEWS


@pytest.mark.slow
def test_control_inductor_changes_the_bits_of_a_plain_cast_and_add():
    def add(weight, residual):
        return weight.bfloat16() + residual

    weight, residual = torch.linspace(-1, 1, 999), torch.linspace(2, 3, 999).bfloat16()
    assert not same_bits(torch.compile(add, fullgraph=True)(weight, residual), add(weight, residual))
