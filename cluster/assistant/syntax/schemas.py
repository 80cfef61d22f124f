"""What a JSON schema says about arguments that are not written as JSON. A schema may be malformed."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from samebits.cluster.assistant.lark import Lark, Schema, either

_TYPES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
ALL_TYPES = frozenset(_TYPES.values())

_DEFINITIONS = ("$defs", "definitions")
_BRANCHES = ("anyOf", "oneOf", "allOf")
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_KEY = re.compile(r"[\w$@.-]+")
_ANY_KEY = "/[A-Za-z0-9_$@.-]+/"
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(?:\$defs|definitions)/)')
_MOST_PROPERTIES = 100
_MOST_COPIED = 100_000  # characters of definitions, which each property that refers to them needs


@dataclass(frozen=True)
class Property:
    key: str | None  # None stands for any number of properties, of any names
    schema: Schema  # with the definitions that it refers to
    required: bool = False

    def head(self, lark: Lark, before: str, after: str) -> str:
        if self.key is None:
            return f"{lark.text(before)} {_ANY_KEY} {lark.text(after)}"
        return lark.text(before + self.key + after)


def property_types(parameters: Schema, key: str) -> frozenset[str]:
    """The types that one argument may have. All of them, unless the schema says."""
    declared = [node.get("properties") for node in _nodes(parameters, parameters)]
    schemas = [each[key] for each in declared if isinstance(each, Mapping) and key in each]
    return value_types({"anyOf": schemas}, parameters)


def value_types(schema: Schema, root: Schema) -> frozenset[str]:
    nodes = _nodes(schema, root)
    stating = [node for node in nodes if "type" in node or not node.keys() & {"$ref", *_BRANCHES}]
    return frozenset().union(*map(_own_types, stating)) or ALL_TYPES


def string_choices(schema: Schema) -> Sequence[str] | None:
    """The strings that a schema allows: all, if it is empty. None if that takes more to say."""
    choices: list[str] = []
    free = others = False
    for node in _nodes(schema, schema):
        if has_only(node, "anyOf") or has_only(node, "$ref"):
            free = free or has_only(node)
        elif not has_only(node, "type", "enum", "const") or not _declared_types(node):
            return None
        elif (listed := _listed(node)) is None:
            free = free or "string" in _own_types(node)
            others = others or _own_types(node) != {"null"}
        elif _own_types(node) <= {"string", "null"}:
            choices += [each for each in listed if isinstance(each, str) and "string" in _own_types(node)]
        else:
            return None
    return () if free else choices if choices and not others else None


def properties_of(schema: Schema) -> list[Property] | None:
    """None unless any choice of them that has the required ones meets the object's schema."""
    listed, required = schema.get("properties", {}), schema.get("required", [])
    text = json.dumps(schema)
    if not (
        has_only(schema, "type", "properties", "required", "additionalProperties")
        and isinstance(listed, Mapping)
        and isinstance(required, list)
        and len(listed) <= _MOST_PROPERTIES
        and all(_KEY.fullmatch(str(key)) and isinstance(each, Mapping) for key, each in listed.items())
        and all(isinstance(key, str) and key in listed for key in required)
        and not _OTHER_REFERENCE.search(text)
        and text.count('"$ref"') * len(json.dumps(_definitions(schema))) <= _MOST_COPIED
    ):
        return None
    if listed or (others := schema.get("additionalProperties", True)) is False:
        return [Property(str(key), standalone(each, schema), key in required) for key, each in listed.items()]
    return [Property(None, {})] if others is True else None


def properties_grammar(
    lark: Lark, properties: Sequence[Property], written: Callable[[Property], str], between: str
) -> str:
    """The properties in their order, of which those that are not required may be left out."""
    first = rest = ""  # from one property on: if none has been written yet, and if one has
    for each in reversed(properties):
        one = lark.rule(written(each))
        if each.key is None:
            return f"({lark.repeated(one, between)})?"
        here = f"{one} {rest}"
        first = lark.rule(here if each.required else either([here, first]) if first else f"({here})?")
        rest = lark.rule(f"({lark.text(between)} {one}){'' if each.required else '?'} {rest}")
    return first


def has_only(schema: Schema, *keywords: str) -> bool:
    """Whether nothing else in it constrains a value."""
    return schema.keys() <= {*keywords, *_ANNOTATIONS, *_DEFINITIONS}


def standalone(schema: Schema, root: Schema) -> Schema:
    return {**schema, **_definitions(root)} if '"$ref"' in json.dumps(schema) else schema


def _definitions(root: Schema) -> Schema:
    return {name: root[name] for name in _DEFINITIONS if name in root}


def _nodes(schema: Schema, root: Schema) -> list[Schema]:
    """A schema, its branches and what they refer to, each once."""
    found: dict[int, Schema] = {}
    waiting: list[Any] = [schema]
    while waiting:
        if isinstance(node := waiting.pop(), Mapping) and id(node) not in found:
            found[id(node)] = node
            for name in _BRANCHES:
                waiting += node[name] if isinstance(node.get(name), list) else ()
            if isinstance(reference := node.get("$ref"), str):
                target: Any = root
                for step in reference.split("/")[1:]:
                    target = target.get(step) if isinstance(target, Mapping) else None
                waiting.append(target)
    return list(found.values())


def _listed(node: Schema) -> list[Any] | None:
    listed = [node["const"]] if "const" in node else node.get("enum")
    return listed if isinstance(listed, list) else None


def _declared_types(node: Schema) -> frozenset[str]:
    declared = node.get("type", list(ALL_TYPES))
    return ALL_TYPES & set(map(str, declared if isinstance(declared, list) else [declared]))


def _own_types(node: Schema) -> frozenset[str]:
    declared, listed = _declared_types(node) or ALL_TYPES, _listed(node)
    return declared if listed is None else declared & {_TYPES.get(type(each)) for each in listed} or declared
