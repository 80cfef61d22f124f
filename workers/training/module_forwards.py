"""The forward methods that `make_exact` gives to a model's layers, embeddings, final norm and head.

Each module that FSDP may shard is still called, and reads only its own parameters, so its hooks fire.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from samebits.kernels.interface import Routing
from samebits.workers.models.decoder import add_norm
from samebits.workers.models.layer_loader import LayerLoader
from samebits.workers.models.weights import EMBEDDING, HEAD
from samebits.workers.parallel.shard import UNCUT
from samebits.workers.parallel.tensor import ALONE
from samebits.workers.training.adapters import is_wrapper, refuse
from samebits.workers.training.attention import PackedAttention
from samebits.workers.training.binding import Binding, as_it_is, backbone
from samebits.workers.training.layers import TrainableKernels, linear, norm, scale_rows
from samebits.workers.training.logprobs import logprobs_and_entropy


def replace_module_forwards(model: Any, binding: Binding) -> None:
    inner = backbone(model)
    for index, layer in enumerate(inner.layers):
        if not hasattr(layer, "exact_binding"):
            layer.__class__ = _exact_layer_class(layer.__class__)
        layer.exact_binding, layer.exact_index = binding, index
    for module, bare in ((inner.norm, _final_norm), (model.lm_head, _head)):
        module.forward = partial(bare, module, binding)
    for module, factor in _scaled_embeddings(inner, binding):
        module.forward = partial(_scaled_embedding, module, factor)


def exact_norm(inner: Any, binding: Binding) -> Any:
    return _with_forward(inner.norm, _final_norm, binding)


def exact_head(model: Any, binding: Binding) -> Any:
    return _with_forward(model.lm_head, _head, binding)


def _with_forward(module: Any, forward: Callable[..., Any], binding: Binding) -> Any:
    """Since `make_exact`, PEFT may have put a wrapper in the module's place."""
    if not (isinstance(module.forward, partial) and module.forward.func is forward):
        module.forward = partial(forward, module, binding)  # torch.compile cannot make a MethodType
    return module


def check_embeddings(model: Any, binding: Binding) -> None:
    """An embedding is called as a module, since it only copies rows."""
    embedding = backbone(model).embed_tokens
    if any(is_wrapper(module) for module, _ in _scaled_embeddings(backbone(model), binding)):
        refuse("an adapter on a scaled embedding", "Leave the embeddings out of the PEFT config.")
    if binding.spec.tied_embeddings and (is_wrapper(embedding) or is_wrapper(model.lm_head)):
        refuse("an adapter on a tied embed_tokens or lm_head", "Leave both out of the PEFT config.")
    binding.tensor(embedding, EMBEDDING, depth=2, fetch=as_it_is)


def _scaled_embeddings(inner: Any, binding: Binding) -> list[tuple[Any, float]]:
    """Gemma's scale their own rows, and would round otherwise than the server."""
    factors = {
        "embed_tokens": binding.spec.multipliers.embedding,
        "embed_tokens_per_layer": math.sqrt(binding.spec.per_layer_size),
    }
    found = [(getattr(inner, name, None), factor) for name, factor in factors.items()]
    return [(module, factor) for module, factor in found if hasattr(module, "embed_scale")]


def _scaled_embedding(self: Any, factor: float, ids: Tensor) -> Tensor:
    return scale_rows(nn.Embedding.forward(self, ids).bfloat16(), factor).to(self.weight.dtype)


@cache
def _exact_layer_class(original: type) -> type:
    """A subclass, because transformers checkpoints a class's `forward`. FSDP finds a layer by its name."""
    return type(original.__name__, (original,), {"forward": _layer})


class _RecordingKernels(TrainableKernels):
    def __init__(self) -> None:
        self.router_logits: list[Tensor] = []

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        self.router_logits.append(logits)
        return super().route(logits, routing, bias)


def _layer(
    self: Any,
    residual: Tensor,
    positions: Tensor,
    embedded: Tensor | None,
    keys: Tensor | None,
    key_gain: Tensor | None,
    *rotaries: Tensor,
) -> tuple[Tensor, ...]:
    """The next residual, as bf16 [rows, hidden]. Then come its `keys` and `key_gain` if later layers read
    them, and the router's logits if there are any. FSDP may have widened the inputs."""
    binding, index, kernels = self.exact_binding, self.exact_index, _RecordingKernels()
    spec, attention = binding.spec, PackedAttention(binding.kinds, rotaries, positions)
    layer = LayerLoader(spec, binding.layer_reader(self, index), UNCUT, ALONE, None).layer(index)
    if keys is not None and key_gain is not None:
        attention.keys[spec.layer(index).source] = keys.bfloat16(), key_gain.bfloat16()
    inputs = None, residual.bfloat16(), None if embedded is None else embedded.bfloat16()
    residual, _ = add_norm(kernels, spec, *layer.run(kernels, inputs, attention, spec, ALONE), None)
    return residual, *(attention.keys[index] if index in binding.sources else ()), *kernels.router_logits


def _final_norm(self: Any, binding: Binding, hidden: Tensor) -> Tensor:
    gain = binding.reader(self, "model.norm.weight", "final_gain").vector("final_gain")
    normed = norm(hidden.bfloat16().flatten(0, -2), gain, binding.spec.epsilon)
    return normed.view(hidden.shape).to(self.weight.dtype)  # so that it suits a head of the user's own


def _head(
    self: Any, binding: Binding, hidden: Tensor, targets: Tensor | None = None, temperature: float = 1.0
) -> Any:
    """fp32 logits, before the model's multiplier. With `targets`, their logprobs and the entropy instead."""
    name = "embedding" if binding.spec.tied_embeddings else "head"
    weight, rows = binding.reader(self, HEAD, name).matrix(name).values, hidden.bfloat16().flatten(0, -2)
    if targets is None:
        return linear(rows.contiguous(), weight, None, torch.float32).view(*hidden.shape[:-1], len(weight))
    heats = None if temperature == 1 else torch.full_like(targets, temperature, dtype=torch.float32)
    return logprobs_and_entropy(
        rows, weight, targets, heats, binding.spec.multipliers.logits, binding.spec.logit_cap
    )
