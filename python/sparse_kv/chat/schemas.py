"""Users' JSON schemas: limits on their size, rewriting them, and the types that they give to a tool's arguments."""

import contextlib
import itertools
import json
from collections.abc import Callable, Mapping
from typing import Any

from sparse_kv.chat.literals import read_value

JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
MAX_VISITS = 256  # references can loop
MAX_BYTES = 256 << 10
MAX_VALUES = 6000  # llguidance's time grows as their square
MAX_OPTIONAL = 1024  # properties of one object, all of which llguidance weighs at each key
MAX_PATTERNS = 64  # of patternProperties, which llguidance compares in pairs
MAX_DEPTH = 600  # llguidance recurses through references, and would overflow the stack
SCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions"}  # keywords that hold schemas by name
SCHEMA_HOLDERS = {"items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"}


def check_size(text: str) -> int:
    """Counts the values of a schema, given as JSON, and refuses one that would take too much time or stack."""
    if len(text) > MAX_BYTES:
        raise ValueError(f"the schema has {len(text):,} bytes, and needs at most {MAX_BYTES:,}")
    values, references = [(json.loads(text), 0)], dict[str, int]()
    for value, depth in values:
        if isinstance(value, dict) and isinstance(target := value.get("$ref"), str):
            references[target] = max(depth, references.get(target, 0))
        if isinstance(value, dict | list):
            values += [(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value)]
        if len(values) > MAX_VALUES:
            raise ValueError(f"the schema needs at most {MAX_VALUES:,} JSON values")
    for value, _ in values:
        if isinstance(properties := at(value, "properties"), dict):
            required = {key for key in _listed(value, "required") if isinstance(key, str)}
            if len(properties.keys() - required) > MAX_OPTIONAL:
                raise ValueError(f"an object of the schema needs at most {MAX_OPTIONAL:,} optional properties")
    patterns = (at(value, "patternProperties") for value, _ in values)
    if sum(len(each) for each in patterns if isinstance(each, dict)) > MAX_PATTERNS:
        raise ValueError(f"the schema needs at most {MAX_PATTERNS} patternProperties")
    if sum(references.values()) > MAX_DEPTH:  # a path follows each reference once at most
        raise ValueError(f"the depths of the schema's distinct references need to add up to at most {MAX_DEPTH:,}")
    return len(values)


def rewritten(schema: Any, rewrite: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """Returns a copy of a schema in which it and each schema inside it has gone through `rewrite`."""
    if isinstance(schema, list):
        return [rewritten(item, rewrite) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    copy = dict(schema)
    for key, value in schema.items():
        if key in SCHEMA_HOLDERS:
            copy[key] = rewritten(value, rewrite)
        elif key in SCHEMA_MAPS and isinstance(value, Mapping):
            copy[key] = {name: rewritten(item, rewrite) for name, item in value.items()}
    return rewrite(copy)


def simplified(schema: Any) -> Any:
    """Drops the keywords that llguidance lacks where they rule nothing out, as zod and pydantic write them."""
    idle: dict[str, tuple[Any, ...]] = {"propertyNames": (True, {}, {"type": "string"}), "uniqueItems": (False,)}
    return rewritten(schema, lambda each: {key: x for key, x in each.items() if x not in idle.get(key, ())})


def types_of(schema: Any, root: Mapping[str, Any]) -> set[str]:
    """Returns the JSON types that `schema` names, if any, following unions and references into `root`."""
    types: set[str] = set()
    pending = [schema]
    for schema in itertools.islice(pending, MAX_VISITS):
        if not isinstance(schema, Mapping):
            continue
        types.update(name for name in _listed(schema, "type") if isinstance(name, str))
        values = _listed(schema, "enum") + ([schema["const"]] if "const" in schema else [])
        types.update(JSON_TYPES.get(type(value), "null") for value in values)
        pending += _listed(schema, "anyOf") + _listed(schema, "oneOf") + _listed(schema, "allOf")
        if isinstance(schema.get("$ref"), str):
            pending.append(at(root, *schema["$ref"].split("/")[1:]))
    return types


def at(value: Any, *keys: str) -> Any:
    """Returns what nested objects hold under `keys`, or None."""
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def typed(text: str, types: set[str]) -> Any:
    """Parses an argument that was written without quotes. A string stays exactly as it is."""
    word = {"True": "true", "False": "false", "None": "null"}.get(text.strip(), text)  # as templates write them
    if "string" in types:
        return None if word == "null" and "null" in types else text
    with contextlib.suppress(ValueError):
        return json.loads(word)
    if types & {"array", "object"}:  # some templates write these as Python does
        with contextlib.suppress(ValueError):
            value, end = read_value(text, 0)
            return text if text[end:].strip() else value
    return text


def _listed(schema: Mapping[str, Any], key: str) -> list[Any]:
    value = schema.get(key, [])
    return value if isinstance(value, list) else [value]
