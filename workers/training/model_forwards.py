"""The forward methods that `make_exact` gives to a model and to its backbone: transformers' own interface."""

from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import MoeCausalLMOutputWithPast, MoeModelOutputWithPast
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func
from transformers.utils.generic import ModelOutput

from samebits.errors import RequestError
from samebits.workers.models.decoder import per_layer_inputs
from samebits.workers.training.binding import Binding, backbone
from samebits.workers.training.layers import TrainableKernels, scale_rows, softcap
from samebits.workers.training.module_forwards import check_embeddings, exact_head, exact_norm
from samebits.workers.training.packing import resolve_temperatures
from samebits.workers.training.padding import find_rows, kept_tokens, pad

IGNORED = -100  # transformers' label for a token that is not scored


@dataclass
class LogprobsOutput(ModelOutput):
    """`logprobs` and `entropy` are fp32 [batch, length - 1], for `labels[:, 1:]`, and 0 where ignored."""

    logprobs: Tensor | None = None
    entropy: Tensor | None = None
    aux_loss: Tensor | None = None


def replace_model_forwards(model: Any, binding: Binding) -> None:
    if getattr(model, "use_kernels", False):  # or `train()` would give the final norm a kernel from the Hub
        model.use_kernels = False
    for module, forward in ((model, _causal_lm), (model.model, _text_alone), (backbone(model), _backbone)):
        module.exact_binding, module.forward = binding, MethodType(forward, module)


def _text_alone(self: Any, *arguments: Any, **kwargs: Any) -> Any:
    return self.language_model(*arguments, **kwargs)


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
    last = pad(exact_norm(self, binding)(residual), places, kept)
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
    hidden, head = inner.last_hidden_state, exact_head(self, binding)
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
            loss = loss + _aux_loss_weight(self) * aux_loss
    extras = {"hidden_states": inner.hidden_states, "router_logits": inner.router_logits}
    output = MoeCausalLMOutputWithPast(loss=loss, aux_loss=aux_loss, logits=logits, **extras)
    return _as_asked(output, return_dict)


def _aux_loss_weight(model: Any) -> float:
    """A multimodal model has it only in its config."""
    holder = model if hasattr(model, "router_aux_loss_coef") else model.config.get_text_config()
    return getattr(holder, "router_aux_loss_coef", 0)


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
