"""Checking clients' JSON with pydantic, with errors that name the field and what it needs."""

from collections.abc import Mapping
from typing import Any

import pydantic

OBJECT = pydantic.TypeAdapter(Mapping[str, Any])
NEEDS = {  # by pydantic's name for the error
    "string_type": "a string",
    "list_type": "a list",
    "bool_type": "true or false",
    "dict_type": "an object",
    "model_type": "an object",
}


class JsonObject(pydantic.BaseModel):
    """A JSON object from a client. Types are strict, and null stands for a field's default."""

    model_config = pydantic.ConfigDict(strict=True, extra="allow")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        return without_nulls(fields) if isinstance(fields, Mapping) else fields


def without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def first_fault(error: pydantic.ValidationError, root: str = "") -> tuple[str, Exception]:
    """Returns the first wrong field's path, and the error to raise for it, which does not quote users' text."""
    fault = error.errors()[0]
    path = (root + "".join(f"[{x}]" if isinstance(x, int) else f".{x}" for x in fault["loc"])).removeprefix(".")
    name = path or "the body"
    if fault["type"] == "missing":
        return path, TypeError(f"{name} is missing, and needs a value")
    if needs := NEEDS.get(fault["type"]):
        return path, TypeError(f"{name} is of type {type(fault['input']).__name__}, and needs {needs}")
    return path, ValueError(f"{name}: {fault['msg'].removeprefix('Value error, ')}")


def validated(name: str, value: Any, kind: pydantic.TypeAdapter) -> Any:
    """Returns the argument `name` as pydantic reads it, or raises a TypeError or a ValueError."""
    try:
        return kind.validate_python(value)
    except pydantic.ValidationError as error:
        raise about_field(*first_fault(error, name)) from None


def about_field(path: str, error: Exception) -> Exception:
    """Marks an error that names the field at `path` and quotes none of the user's text, so that it may be logged."""
    error.param = path  # type: ignore[attr-defined]
    return error
