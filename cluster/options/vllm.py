"""vLLM's flags and keywords in samebits' terms: respelled, accepted, ignored or refused."""

import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from typing import Any, NamedTuple

from samebits.cluster.options.vllm_table import SHORT_FLAGS, TABLE, Flag
from samebits.workers.options import Option

_EMPTY = ("", "{}", "[]")
_MULTIPLES = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}
_AUTO_LENGTH = -1
_SAFETENSORS = ("safetensors", "hf")
_OTHER_LOADERS = ("fastsafetensors", "instanttensor", "runai_streamer")  # of the same files


def _count(text: str) -> int:
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([km])|(\d+)([KM])", text):
        return int(Decimal(match[1] or match[3]) * _MULTIPLES[match[2] or match[4]])
    return int(text)


def _length(text: str) -> int:
    return _AUTO_LENGTH if text.lower() == "auto" else _count(text)


class _Spelling(NamedTuple):
    """How vLLM writes a declared option as text, and what its help then adds."""

    parse: Callable[[str], object]
    help: str = ""


_SPELLINGS = {
    "max_model_len": _Spelling(_length, "`32k` is 32,000, `32K` is 32,768, and `auto` or -1 is the default."),
    "max_num_batched_tokens": _Spelling(_count, "`8k` is 8,000, and `8K` is 8,192."),
    "load_format": _Spelling(str, "`safetensors` is `auto`."),
    "override_generation_config": _Spelling(json.loads),
    "hf_overrides": _Spelling(json.loads),
}

# Values that ask for nothing new only beside certain others.
_HARMLESS_IF: dict[str, tuple[str, Callable[[Any, Mapping[str, Any]], bool]]] = {
    "data_parallel_size_local": (
        "that of `-dp`",
        lambda value, given: str(value) == str(given.get("data_parallel_size", 1)),
    ),
    "distributed_executor_backend": (
        "`external_launcher` with one rank",  # each of the launcher's processes then has its own model
        lambda value, given: (
            value == "external_launcher"
            and given.get("tensor_parallel_size", 1) == given.get("data_parallel_size", 1) == 1
        ),
    ),
}


class Translation(NamedTuple):
    keywords: dict[str, Any]  # of declared options
    ignored: list[str]  # flags
    refusals: list[str]


def with_vllms_spellings(option: Option) -> Option:
    """The option as the command line and Ray Serve take it. `translate` brings it back to its declaration."""
    option = replace(option, short=option.short or SHORT_FLAGS.get(option.name))
    if (spelling := _SPELLINGS.get(option.name)) is None:
        return option
    return replace(
        option,
        annotation=option.annotation | str,
        help=f"{option.help} {spelling.help}".strip(),
        kind=option.kind._replace(parse=spelling.parse),
        choices=(),
    )


def undeclared_flags(declared: Mapping[str, Option]) -> dict[str, Flag]:
    return {flag.name: flag for flag in TABLE if flag.name not in declared}


def harmless_values(flag: Flag) -> list[str]:
    """In Markdown."""
    if flag.takes == "nothing":
        return []
    conditional = [_HARMLESS_IF[flag.name][0]] if flag.name in _HARMLESS_IF else []
    return [*(f"`{value}`" for value in flag.harmless), *conditional]


def translate(model: str, keywords: Mapping[str, Any], flags: Mapping[str, Flag]) -> Translation:
    """A keyword that is None counts as not given."""
    given = {name: _parsed(name, value) for name, value in keywords.items() if value is not None}
    ours = {name: value for name, value in given.items() if name not in flags}
    ignored, refusals = [], []
    for name, value in given.items():
        if name in flags and not _asks_for_nothing(flags[name], value, given):
            if flags[name].outcome == "ignored":
                ignored.append(flags[name].flag)
            else:
                refusals.append(_refusal(flags[name], value))

    if str(ours.get("tokenizer", model)) == os.fspath(model):  # as vLLM's own default is
        ours.pop("tokenizer", None)
        if ours.get("tokenizer_revision") == ours.get("revision", "main"):
            del ours["tokenizer_revision"]
    if ours.get("max_model_len") == _AUTO_LENGTH:
        del ours["max_model_len"]
    if (loader := ours.get("load_format")) in (*_SAFETENSORS, *_OTHER_LOADERS):
        ours["load_format"] = "auto"
        ignored += ["--load-format"] * (loader in _OTHER_LOADERS)
    if isinstance(names := ours.get("served_model_name"), list | tuple):
        ours["served_model_name"] = tuple(names) if len(names) > 1 else next(iter(names), None)
    return Translation(ours, ignored, refusals)


def _parsed(name: str, value: object) -> object:
    if name in _SPELLINGS and isinstance(value, str):
        with suppress(ValueError):  # the option's own check refuses it
            return _SPELLINGS[name].parse(value)
    return value


def _asks_for_nothing(flag: Flag, value: object, given: Mapping[str, Any]) -> bool:
    if flag.outcome == "accepted" or _as_text(value) in (*flag.harmless, *_EMPTY):
        return True
    return flag.name in _HARMLESS_IF and _HARMLESS_IF[flag.name][1](value, given)


def _as_text(value: object) -> str:
    """The same for a flag's value, a keyword's, and Ray Serve's string."""
    return str(value).lower().removeprefix("torch.").removesuffix(".0")


def _refusal(flag: Flag, value: object) -> str:
    # Only one of a few choices is quoted. Another value may be long, or a secret.
    choice = f" {value}" if flag.takes == "one" and flag.harmless and flag.name != "hf_token" else ""
    return f"{flag.flag}{choice} is not implemented. {flag.note.replace('`', '')}"
