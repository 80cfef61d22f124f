"""A module's tensor as a server would hold it: with PEFT's LoRA merged in, if the module has one."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from samebits.errors import StartupError
from samebits.workers.models.lora import merge_lora
from samebits.workers.training import gradients
from samebits.workers.training.registration import kernels_for, operator

# Gives a parameter's plain tensor. It also takes the parameter's name, for its errors.
Fetch = Callable[[Tensor, str], Tensor]


def refuse(what: str, advice: str) -> NoReturn:
    raise StartupError(f"samebits cannot keep {what} exact. {advice}")


@operator(lambda weight, *_: weight.new_empty(weight.shape, dtype=torch.bfloat16), gradients.merged)
def merged(weight: Tensor, lora_a: Tensor, lora_b: Tensor, scale: float) -> Tensor:
    """Of a matrix, or of a stack of experts with a stack of each factor."""
    kernels = kernels_for(weight)
    if weight.ndim == 2:
        return merge_lora(kernels, weight, lora_a, lora_b, scale)
    experts = zip(weight, lora_a, lora_b, strict=True)
    return torch.stack([merge_lora(kernels, each, a, b, scale) for each, a, b in experts])


def is_wrapper(module: nn.Module) -> bool:
    """Whether PEFT has put it in the place of one of the model's own."""
    return hasattr(module, "adapter_layer_names")


def check_adapters(model: nn.Module) -> None:
    """Refuses now what a forward pass would refuse later."""
    for config in getattr(model, "peft_config", {}).values():
        if config.peft_type != "LORA":
            refuse(f"PEFT's {config.peft_type.value}", "Use plain LoRA.")
    for module in model.modules():
        if hasattr(module, "lora_A"):
            _active_adapter(module)


def served_tensor(module: nn.Module, attribute: str, name: str, fetch: Fetch) -> Tensor:
    if not is_wrapper(module):
        return fetch(getattr(module, attribute), name)
    from peft.tuners import lora
    from peft.utils import ModulesToSaveWrapper

    if isinstance(module, ModulesToSaveWrapper):  # it gives the attributes of the copy that is in use
        return fetch(getattr(module, attribute), name)
    if not isinstance(module, (lora.Linear, lora.ParamWrapper)):
        kind = f"{type(module).__module__}.{type(module).__name__}"
        refuse(f"{kind} on {name}", "Use plain LoRA, on linear layers or experts.")
    adapter = _active_adapter(module) if getattr(module, "parameter_name", "weight") == attribute else None
    weight = served_tensor(module.base_layer, attribute, name, fetch)
    if adapter is None:
        return weight
    factors: tuple[Any, Any] = module.lora_A[adapter], module.lora_B[adapter]
    lora_a, lora_b = (fetch(factor.weight, name) for factor in factors)
    if weight.ndim == 3:  # PEFT orders A's rows by expert, and B's columns by rank
        lora_a = lora_a.view(len(weight), -1, lora_a.shape[1])
        lora_b = lora_b.view(len(lora_b), -1, len(weight)).permute(2, 0, 1)
        if getattr(module.get_base_layer(), "is_transposed", False):
            lora_a, lora_b = lora_b.mT, lora_a.mT
    return merged(weight, lora_a, lora_b, float(module.scaling[adapter]))


def _active_adapter(layer: Any) -> str | None:
    """The one that PEFT's own forward pass would add to the base weight."""
    if layer.disable_adapters and layer.merged:
        layer.unmerge()
    active = [name for name in layer.active_adapters if name in layer.lora_A]
    if any("adapter_names" in getattr(hook, "keywords", ()) for hook in layer._forward_pre_hooks.values()):
        refuse("a batch with adapter_names", "Choose one adapter with set_adapter.")
    if layer.disable_adapters or layer.merged or not active:
        return None
    if len(active) > 1:
        refuse("several active adapters", "Choose one with set_adapter.")
    [name] = active
    if layer.use_dora.get(name):
        refuse("DoRA", "Set use_dora=False.")
    if name in layer.lora_variant:
        refuse(type(layer.lora_variant[name]).__name__, "Use plain LoRA.")
    if layer.lora_bias.get(name):
        refuse("lora_bias", "Set lora_bias=False.")
    dropout = layer.lora_dropout[name]
    if dropout.training and getattr(dropout, "p", 0):
        refuse("lora_dropout", "Set lora_dropout=0.")
    return str(name)
