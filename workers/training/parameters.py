"""A checkpoint's tensors as parameters, and the way from them to the weights that the decoder takes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor

from samebits.kernels.interface import Matrix
from samebits.kernels.stock.kernels import widen_mxfp4
from samebits.workers.checkpoints.expert_names import Place
from samebits.workers.checkpoints.rows import FP8, Rows
from samebits.workers.checkpoints.stored import StoredWeights
from samebits.workers.models.mlp_weights import mxfp4_parts
from samebits.workers.models.reader import dequantize
from samebits.workers.models.weight import Weight

_SPAN_FIELDS = 4


@dataclass(frozen=True)
class Recipe:
    """How one of the decoder's weights is cut from parameters. A stack of experts counts as one matrix."""

    names: tuple[str, ...]
    spans: tuple[int, ...]  # for each run of rows: an index into `names`, its start, its stop and its step
    stack: int | None
    dtype: torch.dtype
    offset: float
    form: Literal["plain", "transposed", "vectors"]  # of a stack

    @staticmethod
    def of(weight: Weight, place_of: Callable[[Rows], Place]) -> "Recipe":
        names: dict[str, int] = {}
        spans: list[list[int]] = []
        for part in weight.parts:
            place = place_of(part)
            source, rows = names.setdefault(place.name, len(names)), place.rows(part.span)
            first = place.expert[0] * place.shape[1 + place.transposed] if place.expert else 0
            start, stop, step = first + rows.start, first + rows.stop, rows.step
            if spans and step == 1 and (spans[-1][0], *spans[-1][2:]) == (source, start, 1):
                spans[-1][2] = stop
            else:
                spans.append([source, start, stop, step])
        recipe = Recipe(
            tuple(names), tuple(chain(*spans)), weight.stack, weight.dtype, weight.offset, "plain"
        )
        if place.transposed:
            return replace(recipe, form="transposed")
        return replace(recipe, form="vectors") if place.expert and len(place.shape) == 2 else recipe

    def as_rows(self, parameter: Tensor) -> Tensor:
        if self.form == "plain":
            return parameter
        return parameter.flatten() if self.form == "vectors" else parameter.transpose(1, 2).contiguous()


def _as_matrix(x: Tensor) -> Tensor:
    return x[:, None] if x.ndim == 1 else x.flatten(0, -2)


def read_tensors(
    weights: Mapping[str, Weight], stored: StoredWeights, dtype: torch.dtype, device: torch.device
) -> dict[str, Tensor]:
    """By the checkpoint's own names, in `dtype` unless the server keeps more bits."""
    tensors: dict[str, Tensor] = {}
    for weight in weights.values():
        kept = torch.promote_types(dtype, weight.dtype)
        for part in dict.fromkeys(Rows.whole(part.name, *part.shape) for part in weight.parts):
            place = stored.place(part)
            if place.name not in stored:  # it is in MXFP4
                values = widen_mxfp4(*(stored.read([each], torch.uint8) for each in mxfp4_parts(part)))
            elif stored.is_fp8(part):
                values = dequantize(stored.read([part], FP8), stored.read_scales([part]))
            else:
                values = stored.read([part], kept)
            if place.name not in tensors:
                tensors[place.name] = torch.empty(place.shape, dtype=kept, device=device)
            target = place.take(tensors[place.name], place.rows(part.span))
            target.copy_(values.view(target.shape))
    return tensors


def _runs(spans: Sequence[int]) -> Iterator[tuple[int, slice, slice]]:
    """For each run, its parameter's index, its rows there, and its rows in the weight."""
    at = 0
    for field in range(0, len(spans), _SPAN_FIELDS):
        source, start, stop, step = spans[field : field + _SPAN_FIELDS]
        count = (stop - start + step - 1) // step
        yield source, slice(start, stop, step), slice(at, at + count)
        at += count


def _room_for(parameters: list[Tensor], spans: list[int], dtype: torch.dtype, offset: float) -> Tensor:
    *_, (_, _, last) = _runs(spans)
    dtype = torch.float32 if offset else dtype
    return parameters[0].new_empty(last.stop, _as_matrix(parameters[0]).shape[1], dtype=dtype)


@torch.library.custom_op("samebits::cast_rows", mutates_args=())
def cast_rows(parameters: list[Tensor], spans: list[int], dtype: torch.dtype, offset: float) -> Tensor:
    """The rows that `spans` names, one below the other, rounded as the loader rounds them."""
    weight = _room_for(parameters, spans, dtype, 0.0)
    for source, rows, target in _runs(spans):
        weight[target] = _as_matrix(parameters[source])[rows]
    if offset:
        weight = weight.float() + offset
    if weight.is_cuda:
        # A kernel may read its weights before the one launched just before it is done, so that must not be
        # the one that writes them.
        weight.new_zeros(1)
    return weight


@torch.library.custom_op("samebits::cast_rows_backward", mutates_args=())
def cast_rows_backward(grad: Tensor, parameters: list[Tensor], spans: list[int]) -> list[Tensor]:
    grads = [x.new_zeros(x.shape) for x in parameters]
    for source, rows, target in _runs(spans):
        _as_matrix(grads[source])[rows] += grad[target]
    return grads


def _keep_parameters(
    ctx: Any, inputs: tuple[list[Tensor], list[int], torch.dtype, float], output: Tensor
) -> None:
    ctx.save_for_backward(*inputs[0])
    ctx.spans = inputs[1]


def _cast_gradients(ctx: Any, grad: Tensor) -> tuple[list[Tensor], None, None, None]:
    return cast_rows_backward(grad, list(ctx.saved_tensors), ctx.spans), None, None, None


cast_rows.register_fake(_room_for)
cast_rows.register_autograd(_cast_gradients, setup_context=_keep_parameters)
cast_rows_backward.register_fake(lambda grad, parameters, spans: [x.new_empty(x.shape) for x in parameters])


class ParameterReader:
    """DecoderWeights that are cut from parameters, and so have gradients."""

    def __init__(self, recipes: Mapping[str, Recipe], tensors: Mapping[str, Tensor]) -> None:
        self._recipes = recipes
        self._tensors = tensors

    def vector(self, name: str) -> Tensor:
        return self._cast(name).flatten()

    def matrix(self, name: str) -> Matrix:
        return self.bf16_matrix(name)

    def bf16_matrix(self, name: str, *, transposed: bool = False) -> Matrix:
        values = self._cast(name).transpose(-1, -2) if transposed else self._cast(name)
        bias = self.vector(f"{name}.bias") if f"{name}.bias" in self._recipes else None
        return Matrix(values.shape[-2], values.shape[-1], values, None, bias)

    def _cast(self, name: str) -> Tensor:
        recipe = self._recipes[name]
        sources = [recipe.as_rows(self._tensors[key]) for key in recipe.names]
        values = _as_matrix(sources[0])
        # A vector is always copied, for the wait in `cast_rows`. A matrix gets that wait as it is packed.
        if sources[0].ndim == 1 or values.dtype != recipe.dtype or recipe.spans != (0, 0, len(values), 1):
            values = cast_rows(sources, recipe.spans, recipe.dtype, recipe.offset)
        return values if recipe.stack is None else values.view(recipe.stack, -1, values.shape[1])
