"""How each family of models writes its reasoning and its tool calls."""

import re
from dataclasses import dataclass

# These families all think between the same two markers. The prompt shows whether thinking has begun.
REASONING_PARSERS = ("qwen3", "deepseek_r1", "deepseek_v3")
THINK, END_THINK = "<think>", "</think>"

TOOL_NAME = r'[^\s"\\<{]+'


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A call is `opener`, `head`, its arguments as a JSON object, `tail` and `closer`."""

    opener: str
    head: str  # %s is the name
    head_pattern: re.Pattern[str]  # what is read as a head; the group is the name
    tail: str
    closer: str
    between: str  # two calls
    section: tuple[str, ...] = ()  # the markers before the first call and after the last
    separators: tuple[str, ...] = ()  # the markers inside `head`
    # If there are any, the calls are one JSON list after one of them, and `opener` is written just once.
    list_openers: tuple[str, ...] = ()

    @property
    def markers(self) -> tuple[str, ...]:
        return self.list_openers or (self.opener, self.closer, *self.section, *self.separators)


def _deepseek(words: str) -> str:
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    return "<" + bar + words.replace(" ", "\N{LOWER ONE EIGHTH BLOCK}") + bar + ">"


_SEPARATOR = _deepseek("tool sep")


def _deepseek_format(head: str, head_pattern: str, tail: str, between: str) -> CallFormat:
    return CallFormat(
        opener=_deepseek("tool call begin"),
        head=head,
        head_pattern=re.compile(head_pattern + r"\s*(?=\{)"),
        tail=tail,
        closer=_deepseek("tool call end"),
        between=between,
        section=(_deepseek("tool calls begin"), _deepseek("tool calls end")),
        separators=(_SEPARATOR,),
    )


_JSON_HEAD = re.compile(rf'\s*\{{\s*"name"\s*:\s*"({TOOL_NAME})"\s*,\s*"arguments"\s*:\s*(?=\{{)')
CALL_FORMATS = {
    "hermes": CallFormat(  # Qwen2.5 and Qwen3
        opener="<tool_call>",
        head='\n{"name": "%s", "arguments": ',
        head_pattern=_JSON_HEAD,
        tail="}\n",
        closer="</tool_call>",
        between="\n",
    ),
    "deepseek_v3": _deepseek_format(
        f"function{_SEPARATOR}%s\n```json\n",
        rf"\s*function{_SEPARATOR}({TOOL_NAME})\s+```json",
        "\n```",
        "\n",
    ),
    "deepseek_v31": _deepseek_format(f"%s{_SEPARATOR}", rf"\s*({TOOL_NAME})\s*{_SEPARATOR}", "", ""),
    "granite": CallFormat(  # Granite 3
        opener="<tool_call>",
        head='{"name": "%s", "arguments": ',
        head_pattern=_JSON_HEAD,
        tail="}",
        closer="",
        between=", ",
        list_openers=("<tool_call>", "<|tool_call|>"),
    ),
}
