"""From what a request wants its answer to match to a grammar that is known to compile."""

import functools
import json
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from samebits.cluster.assistant.lark import Part, schema_part
from samebits.cluster.assistant.turn import Turn
from samebits.cluster.requests.limits import MAX_GRAMMAR_CHARACTERS, MAX_SCHEMA_DEPTH
from samebits.cluster.requests.params import StructuredOutputsParams
from samebits.cluster.requests.tagged_unions import with_required_tags
from samebits.cluster.text.limits import at_most
from samebits.cluster.text.tokenizer import Tokenizer
from samebits.errors import RequestError, SamebitsError

_CHECKER = Path(__file__).with_name("grammar_check.py")
_CHECK_SECONDS = 20
_PARAM = "structured_outputs"
_MOST_RULES = 1998  # that llguidance's parser can choose between; its lexer has no such limit


def build_grammar(
    wish: StructuredOutputsParams | None, turn: Turn, tokenizer: Tokenizer | None
) -> str | None:
    """None if nothing binds the answer."""
    for schema in turn.tools.schemas.values() if turn.tools else ():
        _check_depth(schema, "tools")
    content = None if wish is None else _content(wish)
    param = "tools" if turn.tools and (content is None or turn.tools.required) else _PARAM
    try:
        spelled = turn.grammar(content, {})
    except TypeError as error:
        raise RequestError(f"A schema may hold only what JSON can: {error}.", param) from None
    if spelled is None:
        return None
    if tokenizer is None:
        raise RequestError("Structured output needs a tokenizer. Leave out --skip-tokenizer-init.", param)
    at_most(MAX_GRAMMAR_CHARACTERS, len(spelled), "characters of schema or grammar", param)
    grammar = turn.grammar(content, tokenizer.added_ids) or ""
    try:
        fault = _trial(spelled)
        # Only after a fault, so that a schema that compiles keeps its grammar, and so its answers.
        if fault and (tagged := with_required_tags(spelled)) != spelled:
            fault, grammar = _trial(tagged), with_required_tags(grammar)
    except subprocess.TimeoutExpired:  # not remembered, since the machine may have been busy
        fault = f"it takes over {_CHECK_SECONDS} seconds to compile. Simplify it."
    if fault:
        raise RequestError(f"`{param}` cannot be enforced: {fault}", param)
    return grammar


def _content(wish: StructuredOutputsParams) -> Part:
    # Not at the top, because a bare GPU image lacks it.
    from llguidance import regex_to_lark
    from llguidance.gbnf_to_lark import any_to_lark

    if not isinstance(wish, StructuredOutputsParams):
        raise RequestError(f"`{_PARAM}` must be a StructuredOutputsParams.", _PARAM)
    given = {name: value for name, value in vars(wish).items() if value is not None and value is not False}
    match list(given.items()):
        case [("json_object", True)]:
            return schema_part({"type": "object"})
        case [("json", schema)]:
            return schema_part(_schema(schema))
        case [("choice", [*choices])] if choices and all(isinstance(choice, str) for choice in choices):
            spelled = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
            many = len(set(choices)) > _MOST_RULES
            return {"lark_grammar": f"start: CHOICE\nCHOICE: {spelled}" if many else f"start: {spelled}"}
        case [("regex" | "grammar" as kind, str(source))]:
            at_most(MAX_GRAMMAR_CHARACTERS, len(source), "characters", _PARAM)
            try:
                if kind == "regex":
                    return {"lark_grammar": f"start: /{regex_to_lark(source, 'd')}/"}
                return {"lark_grammar": any_to_lark(source)}
            except Exception as error:  # the library raises nothing narrower
                raise RequestError(f"The {kind} cannot be read: {str(error)[:300]}", _PARAM) from None
    raise RequestError(
        f"`{_PARAM}` must have one of `json`, `json_object`, `regex`, `grammar` and `choice` (some strings).",
        _PARAM,
    )


def _schema(given: object) -> Mapping[str, object]:
    try:
        schema = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The schema is not valid JSON: {error}.", _PARAM) from None
    if not isinstance(schema, Mapping):
        raise RequestError("The schema must be a JSON object.", _PARAM)
    _check_depth(schema, _PARAM)
    return schema


def _check_depth(schema: object, param: str) -> None:
    level: list[Any] = [schema]
    values = 0
    for _ in range(MAX_SCHEMA_DEPTH + 1):
        nests = [each.values() if isinstance(each, Mapping) else each for each in level if _nests(each)]
        if not nests:
            return
        values += sum(map(len, nests))
        at_most(MAX_GRAMMAR_CHARACTERS, values, "values in a schema", param)
        level = [value for nest in nests for value in nest]
    raise RequestError(
        f"`{param}` nests deeper than {MAX_SCHEMA_DEPTH} levels. Flatten it with $defs.", param
    )


def _nests(value: object) -> bool:
    return isinstance(value, Mapping | list | tuple)


@functools.lru_cache(maxsize=256)
def _trial(grammar: str) -> str:
    """What is wrong with the grammar, if anything."""
    command = [sys.executable, "-P", str(_CHECKER)]
    check = subprocess.run(command, input=grammar.encode(), capture_output=True, timeout=_CHECK_SECONDS)
    if check.returncode < 0:
        return "it is too large, or its references run too deep, to compile. Simplify it."
    if check.returncode:
        raise SamebitsError(f"llguidance cannot be run: {check.stderr.decode(errors='replace')[-300:]}")
    fault = check.stdout.decode().partition("\n")[0][:300]
    if "coerce_one_of" in fault:
        return "a `oneOf` has branches that overlap. Write `anyOf`, or require a property that differs."
    return "no text matches it." if fault == "NoExtensionBias" else fault
