"""Unions with a `discriminator`, as pydantic writes them.

A tag that has a default is not `required`, so the branches overlap. Yet pydantic reads no value without it.
"""

import json
from collections.abc import Iterator
from typing import Any


def with_required_tags(grammar: str) -> str:
    """From llguidance's list of grammars to another. Without such a union, it is the same."""
    parsed, unions = json.loads(grammar), []
    for part in parsed["grammars"]:
        root = part.get("json_schema")
        for schema in list(_objects(root)):
            match schema:
                case {"oneOf": list(), "discriminator": {"propertyName": str(tag)}} if "anyOf" not in schema:
                    _require(tag, schema, root)
                    unions.append(schema)
    for union in unions:  # llguidance cannot prove recursive branches apart, and the tag says that they are
        del union["discriminator"]
        union["anyOf"] = union.pop("oneOf")
    return json.dumps(parsed)


def _objects(value: object) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _objects(inner)


def _require(tag: str, union: dict[str, Any], root: dict[str, Any]) -> None:
    """In each branch, which may be a reference or another union."""
    pending: list[Any] = [union]
    seen = set()
    while pending:
        if id(schema := pending.pop()) in seen:
            continue
        seen.add(id(schema))
        match schema:
            case {"$ref": str(pointer)} if pointer.startswith("#"):
                pending.append(_resolve(pointer, root))
            case {"oneOf": list(branches)}:
                pending += branches
            case {"properties": dict(properties)} if tag in properties:
                required = schema.setdefault("required", [])
                if isinstance(required, list) and tag not in required:
                    required.append(tag)


def _resolve(pointer: str, root: object) -> object:
    for name in pointer.split("/")[1:]:
        root = root.get(name) if isinstance(root, dict) else None
    return root
