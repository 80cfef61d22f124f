"""From prompts and answers to one run of rows. All checks happen here, outside what torch.compile traces."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from samebits.errors import RequestError
from samebits.workers.models.spec import ModelSpec
from samebits.workers.scheduling.sampling_state import MIN_TEMPERATURE
from samebits.workers.validation import RANGES, check_number

TokenLists = Iterable[Iterable[int] | Tensor] | Tensor


@dataclass(frozen=True)
class PackedBatch:
    """Made by `TrainableModel.pack`. Each sequence but its last token is a run of rows, with no padding."""

    token_ids: Tensor  # int32 [rows]
    positions: Tensor  # int32 [rows], on the host
    scored_rows: Tensor  # int32 [answer tokens]: the row that predicts each
    targets: Tensor  # int32 [answer tokens]
    temperatures: Tensor | None  # fp32 [answer tokens], or None if all are 1
    answer_lengths: tuple[int, ...]
    limits: tuple[int, int]  # the vocabulary and the context that it was checked against

    def split(self, values: Tensor) -> list[Tensor]:
        """From a value for each answer token to a tensor for each answer."""
        return list(torch.split(values, list(self.answer_lengths)))

    def spread(self, values: Iterable[float] | Tensor) -> Tensor:
        """From a value for each answer, such as its advantage, to that value for each of its tokens."""
        device, lengths = self.targets.device, self.answer_lengths
        each = torch.as_tensor(values if isinstance(values, Tensor) else list(values)).to(device)
        if each.shape != (len(lengths),):
            raise RequestError(
                f"Give one value for each of the {len(lengths)} answers, not {list(each.shape)}.", "values"
            )
        return each.repeat_interleave(torch.tensor(lengths, device=device), output_size=sum(lengths))


def pack(
    spec: ModelSpec,
    device: torch.device,
    prompts: TokenLists,
    answers: TokenLists,
    temperature: float | Iterable[float],
) -> PackedBatch:
    starts, ends = _token_lists("prompts", prompts, spec), _token_lists("answers", answers, spec)
    if len(starts) != len(ends):
        raise RequestError(
            f"There are {len(starts)} prompts and {len(ends)} answers. Give each answer its own prompt.",
            "answers",
        )
    if not any(ends):
        raise RequestError("No answer has a token, so there is nothing to score.", "answers")
    token_ids: list[int] = []
    positions: list[int] = []
    scored_rows: list[int] = []
    temperatures: list[float] = []
    for index, (prompt, answer, heat) in enumerate(
        zip(starts, ends, resolve_temperatures(temperature, len(ends)), strict=True)
    ):
        if not prompt:
            raise RequestError(f"prompts[{index}] is empty. Give at least one token.", "prompts")
        if (length := len(prompt) + len(answer)) > spec.max_positions:
            raise RequestError(
                f"prompts[{index}] and its answer have {length} tokens, and the model has "
                f"{spec.max_positions} positions. Shorten them.",
                "prompts",
            )
        if answer:
            token_ids += prompt + answer[:-1]
            positions += range(length - 1)
            scored_rows += range(len(token_ids) - len(answer), len(token_ids))
            temperatures += [heat] * len(answer)

    def integers(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    raw = set(temperatures) == {1}
    return PackedBatch(
        token_ids=integers(token_ids),
        positions=torch.tensor(positions, dtype=torch.int32, device="cpu"),
        scored_rows=integers(scored_rows),
        targets=integers([token for answer in ends for token in answer]),
        temperatures=None if raw else torch.tensor(temperatures, dtype=torch.float32, device=device),
        answer_lengths=tuple(map(len, ends)),
        limits=(spec.vocab_size, spec.max_positions),
    )


def _plain(value: Any) -> Any:
    """Tensors and arrays as lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _listed(value: object, name: str, param: str, wanted: str) -> list[Any]:
    value = _plain(value)
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise RequestError(f"{name} must be {wanted}, not {type(value).__name__}.", param)
    return list(value)


def _token_lists(param: str, given: object, spec: ModelSpec) -> list[list[int]]:
    lists = []
    for index, item in enumerate(_listed(given, param, param, "a list of lists of token ids")):
        tokens = list(map(_plain, _listed(item, f"{param}[{index}]", param, "a list of token ids")))
        for token in tokens:
            if (
                isinstance(token, bool)
                or not isinstance(token, Integral)
                or not 0 <= int(token) < spec.vocab_size
            ):
                raise RequestError(
                    f"{param}[{index}] holds {token!r}. Token ids are whole numbers from 0 to "
                    f"{spec.vocab_size - 1}, with no padding.",
                    param,
                )
        lists.append(tokens)
    return lists


def resolve_temperatures(given: object, count: int) -> list[float]:
    given = _plain(given)
    wanted = "a number, or a list with one for each answer"
    values = (
        [given] * count if isinstance(given, Real) else _listed(given, "temperature", "temperature", wanted)
    )
    if len(values) != count:
        raise RequestError(f"temperature has {len(values)} values for {count} answers.", "temperature")
    for value in values:
        check_number("temperature", value, RANGES["temperature"])
    # The server reports a greedy answer's logprobs unscaled.
    return [1.0 if value < MIN_TEMPERATURE else float(value) for value in values]
