"""How each family of models writes its reasoning and its tool calls, by vLLM's names for their parsers."""

import re
from dataclasses import replace

from samebits.cluster.assistant.syntax.base import TOOL_NAME, CallFormat, TurnFormat
from samebits.cluster.assistant.syntax.gemma import GemmaCalls
from samebits.cluster.assistant.syntax.harmony import HARMONY_CALLS, Harmony
from samebits.cluster.assistant.syntax.json_calls import JSON_HEAD, JsonCalls, JsonList
from samebits.cluster.assistant.syntax.mistral import MistralCalls
from samebits.cluster.assistant.syntax.pythonic import PythonicCalls, PythonicList
from samebits.cluster.assistant.syntax.reasoning import MarkedReasoning
from samebits.cluster.assistant.syntax.tagged import TaggedCalls

THINK, END_THINK = "<think>", "</think>"
THINK_TAGS = MarkedReasoning(openers=(THINK,), closers=(END_THINK,), after="\n\n")
HARMONY = Harmony()
_GLM_THINK_TAGS = replace(THINK_TAGS, before="\n", after="\n")

REASONING_PARSERS: dict[str, TurnFormat] = {
    "qwen3": THINK_TAGS,
    "deepseek_r1": THINK_TAGS,
    "deepseek_v3": THINK_TAGS,
    "gemma4": MarkedReasoning(openers=("<|channel>",), label="thought", closers=("<channel|>",)),
    "glm45": _GLM_THINK_TAGS,
    "glm47": _GLM_THINK_TAGS,
    "granite": MarkedReasoning(
        openers=("Here is my thought process:", "Here's my thought process:"),
        closers=("Here is my response:", "Here's my response:"),
        after="\n",
    ),
    "kimi_k2": THINK_TAGS,
    "mistral": MarkedReasoning(openers=("[THINK]",), closers=("[/THINK]",)),
    "olmo3": THINK_TAGS,
    "openai_gptoss": HARMONY,
}


def _deepseek(words: str) -> str:
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    return "<" + bar + words.replace(" ", "\N{LOWER ONE EIGHTH BLOCK}") + bar + ">"


_SEPARATOR = _deepseek("tool sep")
_NAME = f"(?P<name>{TOOL_NAME})"


def _deepseek_format(head: str, head_pattern: str, tail: str, between: str) -> JsonCalls:
    return JsonCalls(
        opener=_deepseek("tool call begin"),
        head=head,
        head_pattern=re.compile(head_pattern + r"\s*"),
        tail=tail,
        closer=_deepseek("tool call end"),
        between=between,
        section=(_deepseek("tool calls begin"), _deepseek("tool calls end")),
        separators=(_SEPARATOR,),
        lenient=True,
    )


_HERMES = JsonCalls(
    opener="<tool_call>",
    head='\n{"name": "%s", "arguments": ',
    head_pattern=JSON_HEAD,
    tail="}\n",
    closer="</tool_call>",
    between="\n",
)
_QWEN3_XML = TaggedCalls(
    opener="<tool_call>",
    name_tags=("<function=", ">"),
    key_tags=("<parameter=", ">"),
    value_tags=("", "</parameter>"),
    end="</function>",
    closer="</tool_call>",
    gap="\n",
    padding="\n",
    python_constants=True,
)
_GLM = TaggedCalls(
    opener="<tool_call>",
    key_tags=("<arg_key>", "</arg_key>"),
    value_tags=("<arg_value>", "</arg_value>"),
    closer="</tool_call>",
)
_KIMI_ARGUMENTS = "<|tool_call_argument_begin|>"

CALL_FORMATS: dict[str, CallFormat] = {
    "hermes": replace(_HERMES, lenient=True),
    "deepseek_v3": _deepseek_format(
        f"function{_SEPARATOR}%s\n```json\n", rf"\s*function{_SEPARATOR}{_NAME}\s+```json", "\n```", "\n"
    ),
    "deepseek_v31": _deepseek_format(f"%s{_SEPARATOR}", rf"\s*{_NAME}\s*{_SEPARATOR}", "", ""),
    "granite": JsonList(openers=("<tool_call>", "<|tool_call|>"), lenient=True),
    "granite4": _HERMES,
    "gemma4": GemmaCalls(),
    "glm45": replace(_GLM, gap="\n"),
    "glm47": _GLM,
    "kimi_k2": JsonCalls(
        opener="<|tool_call_begin|>",
        head="functions.%s:",
        # The template writes a call's id in the place of its name, so the model's own id is kept.
        head_pattern=re.compile(rf"\s*(?P<id>(?:functions\.)?{_NAME}:\d+)\s*{re.escape(_KIMI_ARGUMENTS)}\s*"),
        after_number=_KIMI_ARGUMENTS,
        closer="<|tool_call_end|>",
        section=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        separators=(_KIMI_ARGUMENTS,),
    ),
    "mistral": MistralCalls(),
    "olmo3": PythonicCalls(opener="<function_calls>", between="\n", closer="</function_calls>"),
    "openai": HARMONY_CALLS,
    "pythonic": PythonicList(),
    "qwen3_coder": _QWEN3_XML,
    "qwen3_xml": _QWEN3_XML,
}
