"""Prints docs/reference/options.md, from the options' declarations and the commands' parsers."""

import argparse
from collections.abc import Iterable, Sequence

from samebits.cluster.options.combined import OPTIONS
from samebits.deploy.cli.commands import COMMANDS
from samebits.deploy.cli.flags import GROUPS, default_text
from samebits.workers.options import SWITCH, Option, options_of, whole

_INTRODUCTION = f"""\
<!-- `make docs` writes this page. Edit the options' declarations instead. -->

# Options

An engine, protocol or cluster option has one name in three places:

- a flag, with hyphens or underscores: `samebits serve MODEL --max-num-seqs 64`;
- a keyword of `LLM`: `LLM(MODEL, max_num_seqs=64)`, where `None` counts as not given;
- an argument of the Ray Serve application: `max_num_seqs: 64`. It takes all but `ray_address`.

A switch is `True` or `False` as a keyword, and `1` or `0` in an environment variable. An environment variable
counts only where the option is not given. `N` is {whole().wanted}, unless its row says otherwise.

[Coming from vLLM](vllm.md) says what happens to vLLM's other flags."""


def page() -> str:
    parsers = {}
    for name, summary, add_arguments, _ in COMMANDS:
        parsers[name] = argparse.ArgumentParser(description=summary, add_help=False)
        add_arguments(parsers[name])
    parts = [_INTRODUCTION]
    for holder, title in GROUPS.items():
        options = options_of(holder)
        takers = [f"`{name}`" for name, parser in parsers.items() if _takes(parser, options)]
        parts += [
            f"## {title.capitalize()} options",
            f"Commands that take these: {', '.join(takers)}.",
            table(("flag", "default", "meaning"), (_option_row(OPTIONS[each.name]) for each in options)),
        ]
    for name, parser in parsers.items():
        taken = [options_of(holder) for holder in GROUPS if _takes(parser, options_of(holder))]
        shared = {option.name for options in taken for option in options}
        own = [action for action in parser._actions if action.dest not in shared]
        own.sort(key=lambda action: bool(action.option_strings))
        parts += [
            f"## `samebits {name}`",
            " ".join(filter(None, [parser.description, parser.epilog])),
            table(("argument", "meaning"), map(_argument_row, own)),
        ]
    return "\n\n".join(parts)


def _takes(parser: argparse.ArgumentParser, options: Iterable[Option]) -> bool:
    return {option.name for option in options} <= {action.dest for action in parser._actions}


def _option_row(option: Option) -> tuple[str, ...]:
    kind = option.kind
    negation = f"--no-{option.flag[2:]}" if kind is SWITCH else None
    flags = filter(None, [f"{option.flag} {kind.metavar}".strip(), option.short, negation])
    stated = kind.parse in (int, float) and kind.wanted != whole().wanted  # the introduction has that one
    limits = f" Must be {kind.wanted}." if stated else ""
    return ", ".join(f"`{flag}`" for flag in flags), default_text(option), option.help + limits


def _argument_row(action: argparse.Action) -> tuple[str, ...]:
    value = "" if action.nargs == 0 else action.metavar or action.dest.upper()
    name = f"{', '.join(action.option_strings)} {value}".strip()
    required = " (required)" if action.required and action.option_strings else ""
    return f"`{name}`", (action.help or "") % vars(action) + required


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


if __name__ == "__main__":
    print(page())
