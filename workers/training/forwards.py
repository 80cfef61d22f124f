"""The forward methods that `make_exact` gives to a transformers model and to its modules.

Each module that FSDP may shard is still called, and reads only its own parameters, so its hooks fire.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import MoeCausalLMOutputWithPast, MoeModelOutputWithPast
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func
from transformers.utils.generic import ModelOutput

from samebits.errors import RequestError
from samebits.kernels.interface import Routing
from samebits.workers.models.decoder import add_norm, per_layer_inputs
from samebits.workers.models.layer_loader import LayerLoader
from samebits.workers.models.weights import EMBEDDING, HEAD
from samebits.workers.parallel.shard import UNCUT
from samebits.workers.parallel.tensor import ALONE
from samebits.workers.training.adapters import is_wrapper, refuse
from samebits.workers.training.attention import PackedAttention
from samebits.workers.training.binding import Binding, as_it_is, backbone
from samebits.workers.training.layers import TrainableKernels, linear, norm, scale_rows, softcap
from samebits.workers.training.logprobs import logprobs_and_entropy
from samebits.workers.training.packing import resolve_temperatures
from samebits.workers.training.padding import find_rows, kept_tokens, pad

IGNORED = -100  # transformers' label for a token that is not scored


@dataclass
class LogprobsOutput(ModelOutput):
    """`logprobs` and `entropy` are fp32 [batch, length - 1], for `labels[:, 1:]`, and 0 where ignored."""

    logprobs: Tensor | None = None
    entropy: Tensor | None = None
    aux_loss: Tensor | None = None


def install(model: Any, binding: Binding) -> None:
    if getattr(model, "use_kernels", False):  # or `train()` would give the final norm a kernel from the Hub
        model.use_kernels = False
    inner = backbone(model)
    for index, layer in enumerate(inner.layers):
        if not hasattr(layer, "exact_binding"):
            layer.__class__ = _exact_layer_class(layer.__class__)
        layer.exact_binding, layer.exact_index = binding, index
    for module, forward in ((model, _causal_lm), (model.model, _text_alone), (inner, _backbone)):
        module.exact_binding, module.forward = binding, MethodType(forward, module)
    for module, bare in ((inner.norm, _final_norm), (model.lm_head, _head)):
        module.forward = partial(bare, module, binding)
    for module, factor in _scaled_embeddings(inner, binding):
        module.forward = partial(_scaled_embedding, module, factor)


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


def _text_alone(self: Any, *arguments: Any, **kwargs: Any) -> Any:
    return self.language_model(*arguments, **kwargs)


@cache
def _exact_layer_class(original: type) -> type:
    """A subclass, because transformers checkpoints a class's `forward`. FSDP finds a layer by its name."""
    return type(original.__name__, (original,), {"forward": _layer})


def _current(module: Any, forward: Callable[..., Any], binding: Binding) -> Any:
    """Since `install`, PEFT may have put a wrapper in the module's place."""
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


def _refuse_arguments(given: dict[str, Any], position_ids: Tensor | None) -> None:
    for name in ("past_key_values", "cache"):  # transformers has renamed it
        if given.get(name) is not None:
            raise RequestError(
                "An exact model keeps no KV cache. Sample with samebits.LLM, or pass use_cache=False.", name
            )
    for name in ("pixel_values", "pixel_values_videos", "input_features", "per_layer_inputs"):
        if given.get(name) is not None:
            raise RequestError(f"An exact model takes text alone, and no {name}.", name)
    if given.get("output_attentions"):
        raise RequestError("An exact model cannot give output_attentions.", "output_attentions")
    if given.get("cu_seq_lens_q") is not None and position_ids is None:
        raise RequestError("Mark packed sequences with position_ids too.", "position_ids")


def _asked(config: Any, given: dict[str, Any], name: str) -> bool:
    return bool(getattr(config, name, False) if given.get(name) is None else given[name])


def _backbone(
    self: Any,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    inputs_embeds: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    binding = self.exact_binding
    spec = binding.spec
    _refuse_arguments(kwargs, position_ids)
    if (input_ids is None) == (inputs_embeds is None):
        raise RequestError("Give either input_ids or inputs_embeds.", "input_ids")
    embedded = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
    kept = kept_tokens(embedded, attention_mask)
    places, positions = find_rows(kept, position_ids, spec.max_positions)
    residual = embedded.flatten(0, 1).index_select(0, places).bfloat16()
    if spec.multipliers.embedding != 1 and not hasattr(self.embed_tokens, "embed_scale"):
        residual = scale_rows(residual, spec.multipliers.embedding)
    own = _per_layer_inputs(self, binding, input_ids, places, residual) if spec.per_layer_size else None

    all_states = _asked(self.config, kwargs, "output_hidden_states")
    all_routers = _asked(self.config, kwargs, "output_router_logits")
    rotaries, states, routers = binding.rotaries(residual.device), [], []
    keys: dict[int, list[Tensor]] = {}
    for index, layer in enumerate(self.layers):
        if all_states:
            states.append(pad(residual, places, kept).to(embedded.dtype))
        borrowed = keys.get(spec.layer(index).source, (None, None))
        residual, *logits = layer(
            residual, positions, None if own is None else own[:, index], *borrowed, *rotaries
        )
        if index in binding.sources:
            keys[index], logits = logits[:2], logits[2:]
        if all_routers:
            routers += [pad(each, places, kept).flatten(0, 1) for each in logits]
    last = pad(_current(self.norm, _final_norm, binding)(residual), places, kept)
    found: dict[str, Any] = {
        "last_hidden_state": last,
        "hidden_states": (*states, last) if all_states else None,
        "router_logits": tuple(routers) or None,
    }
    return _as_asked(MoeModelOutputWithPast(**found), kwargs.get("return_dict"))


def _per_layer_inputs(
    inner: Any, binding: Binding, ids: Tensor | None, places: Tensor, embedded: Tensor
) -> Tensor:
    if ids is None:
        raise RequestError(
            "This model's layers have embeddings of their own, so give input_ids.", "input_ids"
        )
    own = inner.embed_tokens_per_layer(ids.flatten().index_select(0, places)).bfloat16()
    linear_name, norm_name = "per_layer_model_projection", "per_layer_projection_norm"
    projection, gain = (
        binding.reader(getattr(inner, module), f"model.{module}.weight", weight)
        for module, weight in ((linear_name, "per_layer_projection"), (norm_name, "per_layer_gain"))
    )
    weights = projection.matrix("per_layer_projection"), gain.vector("per_layer_gain")
    return per_layer_inputs(TrainableKernels(), binding.spec, embedded, own, *weights)


def _as_asked(output: ModelOutput, return_dict: bool | None) -> Any:
    return output.to_tuple() if return_dict is False else output


def _causal_lm(
    self: Any,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    inputs_embeds: Tensor | None = None,
    labels: Tensor | None = None,
    logits_to_keep: int | Tensor = 0,
    logprobs_temperature: float | None = None,
    return_dict: bool | None = None,
    **kwargs: Any,
) -> Any:
    """transformers' own interface. With `logprobs_temperature`, it scores `labels` and holds no logits."""
    binding = self.exact_binding
    spec = binding.spec
    check_embeddings(self, binding)
    inner = self.model(input_ids, attention_mask, position_ids, inputs_embeds=inputs_embeds, **kwargs)
    hidden, head = inner.last_hidden_state, _current(self.lm_head, _head, binding)
    aux_loss: Any = None
    if inner.router_logits is not None:
        experts = spec.experts
        aux_loss = load_balancing_loss_func(inner.router_logits, experts.count, experts.top_k, attention_mask)
    if logprobs_temperature is not None:
        scores = _score(head, hidden, labels, logprobs_temperature)
        return _as_asked(
            LogprobsOutput(logprobs=scores[0], entropy=scores[1], aux_loss=aux_loss), return_dict
        )

    logits = head(_kept_states(hidden, logits_to_keep))
    if spec.multipliers.logits != 1:
        logits = logits * spec.multipliers.logits
    if spec.logit_cap:
        logits = softcap(logits, spec.logit_cap)
    loss = None
    if labels is not None:
        loss = self.loss_function(logits=logits, labels=labels, vocab_size=spec.vocab_size, **kwargs)
        if aux_loss is not None:
            loss = loss + getattr(self, "router_aux_loss_coef", 0) * aux_loss
    extras = {"hidden_states": inner.hidden_states, "router_logits": inner.router_logits}
    output = MoeCausalLMOutputWithPast(loss=loss, aux_loss=aux_loss, logits=logits, **extras)
    return _as_asked(output, return_dict)


def _kept_states(hidden: Tensor, logits_to_keep: int | Tensor) -> Tensor:
    if isinstance(logits_to_keep, int):
        return hidden[:, -logits_to_keep:]
    if logits_to_keep.ndim == 1:
        return hidden[:, logits_to_keep]
    if logits_to_keep.dtype == torch.bool:
        return hidden[logits_to_keep]
    return hidden.take_along_dim(logits_to_keep[..., None], dim=1)


def _score(head: nn.Module, hidden: Tensor, labels: Tensor | None, temperature: float) -> list[Tensor]:
    if labels is None or labels.shape != hidden.shape[:2]:
        raise RequestError("logprobs_temperature needs labels with the shape of input_ids.", "labels")
    targets = labels[:, 1:].to(hidden.device)
    scored = targets != IGNORED
    places = scored.flatten().nonzero()[:, 0]
    [temperature] = resolve_temperatures(temperature, 1)
    found = head(hidden[:, :-1].flatten(0, 1)[places], targets.flatten()[places], temperature)
    return [pad(values, places, scored) for values in found]
