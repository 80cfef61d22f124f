"""From transformers' padded or packed [batch, length] to one run of rows with no padding, and back."""

import torch
from torch import Tensor

from samebits.errors import RequestError
from samebits.workers.training.registration import operator


def _like_rows(kept: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    count = torch.library.get_ctx().new_dynamic_size(min=1)
    return kept.new_empty(count, dtype=torch.int64), kept.new_empty(count, dtype=torch.int32, device="cpu")


def _given_positions(position_ids: Tensor, kept: Tensor, places: Tensor) -> Tensor:
    """A multimodal model has several axes of them, which are all alike in text."""
    axes = position_ids.cpu() if position_ids.ndim > 1 else position_ids.cpu().view(1, -1)
    if axes.ndim > 3 or axes.shape[-2] not in (1, len(kept)) or axes.shape[-1] != kept.shape[1]:
        raise RequestError(
            f"position_ids must have the shape of input_ids, {list(kept.shape)}, and not "
            f"{list(position_ids.shape)}.",
            "position_ids",
        )
    given = axes.expand(*axes.shape[:-2], *kept.shape).reshape(-1, kept.numel())[:, places]
    if (given != given[0]).any():
        raise RequestError(
            "The axes of position_ids differ, as they do for images. An exact model takes text alone.",
            "position_ids",
        )
    return given[0]


@operator(_like_rows)
def find_rows(kept: Tensor, position_ids: Tensor | None, limit: int) -> tuple[Tensor, Tensor]:
    """The flat places of the tokens that are not padding, and on the host their positions.

    A sequence starts with each row of the batch and at each position id of 0, and is counted from 0.
    """
    places = kept.cpu().flatten().nonzero()[:, 0]
    if not len(places):
        raise RequestError("The batch has no token that is not padding.", "attention_mask")
    starts = (places // kept.shape[1]).diff(prepend=places.new_tensor([-1])) > 0
    if position_ids is not None:
        given = _given_positions(position_ids, kept, places)
        starts |= given == 0
        if (given.diff(prepend=given[:1]) != 1)[~starts].any():
            raise RequestError(
                "position_ids must rise by 1 from token to token, or fall to 0 where a sequence starts.",
                "position_ids",
            )
    rows = torch.arange(len(places), device="cpu")
    positions = rows - (rows * starts).cummax(0).values
    if (longest := int(positions.max()) + 1) > limit:
        raise RequestError(
            f"A sequence has {longest} tokens, and the model has {limit} positions. Shorten it.", "input_ids"
        )
    return places.to(kept.device), positions.int()


def kept_tokens(embedded: Tensor, attention_mask: Tensor | None) -> Tensor:
    """bool [batch, length], for `embedded` of [batch, length, width]."""
    if embedded.ndim != 3:
        raise RequestError("input_ids must be [batch, length].", "input_ids")
    if attention_mask is None:
        return embedded.new_ones(embedded.shape[:2], dtype=torch.bool)
    if not isinstance(attention_mask, Tensor) or attention_mask.shape != embedded.shape[:2]:
        raise RequestError(
            "attention_mask must have the shape of input_ids, with 0 for padding. To pack several sequences "
            "into a row, give position_ids.",
            "attention_mask",
        )
    return attention_mask.to(embedded.device) != 0


def pad(rows: Tensor, places: Tensor, kept: Tensor) -> Tensor:
    """[batch, length, ...], with zeros for padding."""
    padded = rows.new_zeros(kept.numel(), *rows.shape[1:]).index_copy(0, places, rows)
    return padded.view(*kept.shape, *rows.shape[1:])
