"""Gives a user's own transformers model the server's bits."""

import re
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import Tensor, nn

from samebits.errors import SamebitsError, StartupError
from samebits.kernels.backends.selector import select
from samebits.workers.checkpoints.wrapped_names import text_model_name
from samebits.workers.models.families.registry import FAMILIES
from samebits.workers.models.weights import HEAD
from samebits.workers.training.adapters import check_adapters, is_wrapper, refuse
from samebits.workers.training.binding import Binding, as_it_is
from samebits.workers.training.module_forwards import check_embeddings, replace_module_forwards

ModelT = TypeVar("ModelT", bound=nn.Module)

_NOISE = ("attention_dropout", "router_jitter_noise")
# What PEFT and torch's wrappers put into a parameter's name.
_WRAPPERS = re.compile(r"\.(base_layer|original_module|_checkpoint_wrapped_module|_orig_mod)(?=\.)")


def make_exact(model: ModelT) -> ModelT:
    """Replaces the forward pass of a transformers causal language model with the server's, in place.

    The model keeps its class and its parameters. It may have a PEFT LoRA adapter, or be given one later.
    """
    causal = causal_model(model)
    from samebits.workers.training.model_forwards import replace_model_forwards  # transformers is optional

    for name in _NOISE:
        if getattr(causal.config.get_text_config(), name, 0):
            refuse(name, f"Load the model with {name}=0.0.")
    if any(hasattr(module, "_hf_hook") for module in causal.modules()):
        refuse("a device_map that splits or offloads the model", "Load it on one device, or use fully_shard.")
    binding = Binding(causal.config)
    if causal.device.type != "meta":
        select(binding.shape, causal.device.type, invariant=True, name=None, block_size=None)  # may refuse
    check_adapters(model)
    check_embeddings(causal, binding)
    _check_parameters(causal, binding)
    replace_module_forwards(causal, binding)
    replace_model_forwards(causal, binding)
    return model


def served_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """For `LLM.update_weights`: copies of an exact model's weights as a server holds them, one at a time.

    LoRA is merged in. Under FSDP each tensor is gathered, so every rank must go through all of them.
    """
    causal = causal_model(model)
    if not hasattr(causal, "exact_binding"):
        raise SamebitsError("served_weights takes a model that make_exact has been called on.")
    binding: Binding = causal.exact_binding
    check_adapters(model)  # one may have come since `make_exact`
    check_embeddings(causal, binding)
    return binding.served_weights(causal)


def causal_model(model: nn.Module) -> Any:
    """The transformers model within any wrappers of PEFT, DDP and torch.compile."""
    architectures = {name: None for f in FAMILIES.values() for name in (f.architecture, *f.wrappers.values())}
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if any(kind.__name__ in architectures for kind in type(module).__mro__):
            if not type(module).__module__.startswith("transformers_modules."):
                return module
            refuse("a model from remote code", "Load it without trust_remote_code.")
    raise StartupError(f"make_exact takes a {', '.join(architectures)}, and not a {type(model).__name__}.")


def _check_parameters(model: Any, binding: Binding) -> None:
    """One that the server does not know would be ignored in silence."""
    added = {
        parameter
        for wrapper in filter(is_wrapper, model.modules())
        for name in wrapper.adapter_layer_names
        for parameter in getattr(wrapper, name, nn.Module()).parameters()
    }
    for path, parameter in model.named_parameters():
        if (name := text_model_name(_WRAPPERS.sub("", path))) is None:
            continue
        as_it_is(parameter, name)
        if name == HEAD and binding.spec.tied_embeddings:
            refuse("an lm_head that is not tied as the config says", "Set tie_word_embeddings=False.")
        if name not in binding.served_as and parameter not in added:
            refuse(f"the parameter {name}", "No server has it, so remove it.")
