"""vLLM's ways of writing a command line, as words that argparse takes."""

import argparse
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from samebits.errors import StartupError

_DOTTED = re.compile(r"(--[a-z][\w-]*|-[acs]c)\.([\w.-]+?)(\+?)(?:=(.*))?", re.DOTALL)


def plain_words(argv: Sequence[str]) -> list[str]:
    """`--a_b` becomes `--a-b`, and `--a.b 1 --a.c x` becomes `--a={"b": 1, "c": "x"}`."""
    words, remaining = list[str](), iter(argv)
    objects: dict[str, tuple[int, dict[str, Any]]] = {}  # by flag: its place in `words`, and its value so far
    for word in remaining:
        if not (dotted := _DOTTED.fullmatch(word)):
            words.append(_hyphenated(word))
            continue
        flag, text = _hyphenated(dotted[1]), next(remaining, "") if dotted[4] is None else dotted[4]
        value: object = text.split(",") if dotted[3] else _json_or_text(text)
        if flag not in objects:
            objects[flag] = len(words), {}
            words.append("")
        place, whole = objects[flag]
        _put(whole, dotted[2].split("."), value)
        words[place] = f"{flag}={json.dumps(whole)}"
    return words


def read_config(path: Path, parser: argparse.ArgumentParser) -> tuple[str | None, list[str]]:
    """The model and the flags in a YAML file whose keys are the flags' names."""
    typed, written = _read_yaml(path)
    model, words, unknown = None, [], []
    for key, value in typed.items():
        flag = _hyphenated(f"--{key}")
        if (action := parser._option_string_actions.get(flag)) is None or flag in ("--config", "--help"):
            unknown.append(str(key))
        elif value is None or value == []:
            continue
        elif action.nargs == 0:
            if not isinstance(value, bool):
                raise StartupError(f"{key} in {path} must be true or false, not {value!r}.")
            opposite = f"--{flag[5:]}" if flag.startswith("--no-") else f"--no-{flag[2:]}"
            words += [flag] if value else [opposite] * (opposite in action.option_strings)
        else:
            # YAML would read a name such as 1.10 as a number, and a key such as 0123 as octal.
            values = [json.dumps(value, default=str)] if isinstance(value, dict) else written[key]
            values = list(map(str, values if isinstance(values, list) else [values]))
            if len(values) > 1 and action.nargs != "+":
                raise StartupError(f"{key} in {path} takes one value, and has {len(values)}.")
            if flag == "--model":
                model = values[0]
            else:
                words += [flag, *values] if len(values) > 1 else [f"{flag}={values[0]}"]
    if unknown:
        raise StartupError(f"{path} has keys that are no flags of `{parser.prog}`: {', '.join(unknown)}.")
    return model, words


def _read_yaml(path: Path) -> tuple[dict[Any, Any], dict[str, Any]]:
    """With its values typed, and with each as it is written."""
    import yaml

    try:
        content = path.expanduser().read_bytes()
        typed, written = yaml.safe_load(content) or {}, yaml.load(content, yaml.BaseLoader) or {}
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError) as error:
        # The library's own text quotes the line, which may hold the API key.
        mark = getattr(error, "problem_mark", None)
        cause = f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else error
        raise StartupError(f"{path} is not valid YAML in UTF-8 ({' '.join(str(cause).split())}).") from None
    if not isinstance(typed, dict):
        raise StartupError(f"{path} must have a line for each flag, such as `max-model-len: 8192`.")
    return typed, typed | written  # a key that `<<` merges in has only its typed value


def _hyphenated(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def _json_or_text(text: str) -> object:
    with suppress(ValueError):
        return json.loads(text)
    return text


def _put(whole: dict[str, Any], keys: list[str], value: object) -> None:
    for key in keys[:-1]:
        if not isinstance(whole.get(key), dict):
            whole[key] = {}
        whole = whole[key]
    whole[keys[-1]] = value
