"""The names of a language model's own tensors, from those that a trainer or a multimodal model saved."""

import logging
import re
from typing import Any

from samebits.errors import StartupError

logger = logging.getLogger(__name__)

# What torch.compile, DDP, FSDP, activation checkpointing and TRL's value-head model add to a tensor's name.
_TRAINERS = re.compile(
    r"^(?:(?:module|pretrained_model|_orig_mod)\.)+|\b_(?:orig_mod|(?:fsdp|checkpoint)_wrapped_module)\."
)
_TEXT_MODEL = re.compile(r"^(?:model\.)?language_model\.(?:(?=lm_head\.)|(?:model\.)?(?P<inner>))")
_UNUSED = re.compile(
    r"(?:model\.)?(?:v_head|mtp|visual|multi_modal_projector"
    r"|(?:vision|audio)_(?:tower|embedder)|embed_(?:vision|audio))\."
)


def text_model_name(name: str) -> str | None:
    """None for a tensor that plays no part in generating from text."""
    name = _TEXT_MODEL.sub(lambda match: "" if match["inner"] is None else "model.", name)
    return None if _UNUSED.match(name) else name


def unwrapped(saved: dict[str, Any], origin: str, *, quiet: bool) -> dict[str, Any]:
    saved_as: dict[str, str] = {}
    skipped = set()
    for name in saved:
        bare = _TRAINERS.sub("", name)
        if (own := text_model_name(bare)) is None:
            skipped.add(_UNUSED.findall(bare)[0] + "*")
        elif (first := saved_as.setdefault(own, name)) != name:
            raise StartupError(f"{origin} has one tensor twice, as {first} and {name}. Remove one of them.")
    if not quiet and (renamed := next((own for own, name in saved_as.items() if own != name), None)):
        logger.info("Reading %s as %s, and the other tensors likewise.", saved_as[renamed], renamed)
    if not quiet and skipped:
        logger.info("Skipping %s, which generating from text does not use.", ", ".join(sorted(skipped)))
    return {own: saved[name] for own, name in saved_as.items()}
