"""The tools that a request offers, and whether the model may or must call them."""

from collections.abc import Mapping, Sequence
from typing import Any

from samebits.cluster.assistant.formats import CALL_FORMATS
from samebits.cluster.assistant.syntax.base import ToolUse, is_tool_name
from samebits.errors import RequestError

Tool = Mapping[str, Any]
ToolChoice = str | Mapping[str, Any]

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


def tool_use(tools: Sequence[Tool], choice: ToolChoice, parallel: bool, parser: str | None) -> ToolUse | None:
    """None if the answer is not to be read for calls."""
    functions = {function["name"]: function for function in map(_function, tools)}
    if len(functions) < len(tools):
        raise RequestError("Two of `tools` have the same name. Give each its own.", "tools")
    if choice == "none" or (choice == "auto" and not tools):
        return None
    if choice == "auto" and parser is None:
        raise RequestError(
            "To let the model choose its tools, start the server with --tool-call-parser. Without it, set "
            '`tool_choice` to "required", to "none" or to one function.',
            "tool_choice",
        )
    match choice:
        case "auto" | "required" if tools:
            pass
        case {"type": "function", "function": {"name": str(name)}} if name in functions:
            functions = {name: functions[name]}
        case _:
            raise RequestError(
                '`tool_choice` must be "none", "auto", "required" or {"type": "function", "function": '
                '{"name": ...}}, and the last two need their function to be among `tools`.',
                "tool_choice",
            )
    required, named = choice != "auto", not isinstance(choice, str)
    return ToolUse(
        form=CALL_FORMATS[parser or "hermes"],  # a grammar can make any model write it
        parameters={name: function.get("parameters") or {} for name, function in functions.items()},
        schemas={name: _schema(function, required) for name, function in functions.items()},
        required=required,
        strict=any(function.get("strict") for function in functions.values()),
        parallel=parallel and not named,
        named=named,
    )


def _function(tool: Tool) -> Mapping[str, Any]:
    match tool:
        case {"function": {"name": str(name)}} if tool.get("type", "function") == "function":
            function: Mapping[str, Any] = tool["function"]
            if is_tool_name(name) and isinstance(function.get("parameters") or {}, Mapping):
                return function
    raise RequestError(
        'Each of `tools` must be {"type": "function", "function": {"name": ..., "parameters": {...}}}, with '
        "no space, quote, backslash, < or { in the name.",
        "tools",
    )


def _schema(function: Mapping[str, Any], required: bool) -> Mapping[str, Any]:
    binding = required or function.get("strict")
    return {**((function.get("parameters") or _NO_ARGUMENTS) if binding else {}), "type": "object"}
