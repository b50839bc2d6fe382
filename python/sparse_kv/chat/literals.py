"""Reads the values in a tool call: JSON, Python's literals, Gemma's, or the mixture of them that models write."""

import json
import re
from typing import Any

GEMMA_QUOTE = '<|"|>'
_SPACE = re.compile(r"\s*")
_COMMA = re.compile(r"\s*,")
_KEY = re.compile(r"""[^\s{}\[\](),:=<"'][^{}\[\](),:=<"'\n]*""")
_ASSIGN = re.compile(r"\s*[:=]")
_STRING = re.compile(r"""<\|"\|>(.*?)<\|"\|>|(["'])((?:\\.|(?!\2)[^\\])*+)\2""", re.S)
_ESCAPE = re.compile(r"(?:\\u[0-9a-fA-F]{4})+|\\x([0-9a-fA-F]{2})|\\(.)", re.S)
_ESCAPED = dict(zip("ntrbf\\/'\"", "\n\t\r\b\f\\/'\"", strict=True))
_WORD = re.compile(r"[\w.+-]+")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
# In a Python call, a string whose own quotes are not escaped: it goes on to the quote that ends the argument.
_UNESCAPED = re.compile(
    r"""\s*(["'])((?:\\.|(?!\w=\1|\1\s*\)\s*[,\]])[^\\])*?)\1"""
    r"(?=\s*,\s*[\w-]+\s*=|\s*,?\s*\)\s*(?:\]\s*(?:<\|tool_call_end\|>|\Z)|,\s*[\w.:/-]+\((?:\)|[\w-]+=)))",
    re.S,
)


def read_value(text: str, position: int) -> tuple[Any, int]:
    """Returns the value that starts at `position`, and its end. Raises a ValueError where it would have to guess."""
    position = _after_space(text, position)
    if string := _STRING.match(text, position):
        return string[1] if string[2] is None else _unescaped(string[3]), string.end()
    if text.startswith("{", position):
        return read_members(text, position + 1, "}")
    if text.startswith("[", position):
        items, position = [], position + 1
        while not text.startswith("]", position := _after_space(text, position)):
            item, position = read_value(text, position)
            items.append(item)
            position = _after_item(text, position, "]")
        return items, position + 1
    if word := _WORD.match(text, position):
        return json.loads(_PYTHON_WORDS.get(word[0], word[0])), word.end()
    raise ValueError("a value is missing")


def read_members(text: str, position: int, closer: str) -> tuple[dict[str, Any], int]:
    """Returns the `key: value` or `key=value` pairs from `position` to `closer`, and the end of that."""
    members: dict[str, Any] = {}
    while not text.startswith(closer, position := _after_space(text, position)):
        if bare := _KEY.match(text, position):
            key, position = bare[0].rstrip(), bare.end()
        else:
            key, position = read_value(text, position)
        if not isinstance(key, str) or key in members or not (assign := _ASSIGN.match(text, position)):
            raise ValueError("a key is missing or repeated")
        if closer == ")" and (string := _UNESCAPED.match(text, assign.end())):
            members[key], position = _unescaped(string[2]), string.end()
        else:
            members[key], position = read_value(text, assign.end())
        position = _after_item(text, position, closer)
    return members, position + 1


def _after_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    assert space is not None  # it can be empty
    return space.end()


def _after_item(text: str, position: int, closer: str) -> int:
    if comma := _COMMA.match(text, position):
        return comma.end()
    if not text.startswith(closer, _after_space(text, position)):
        raise ValueError("a comma is missing")
    return position


def _unescaped(text: str) -> str:
    """Resolves JSON's and Python's escapes. As in Python, a backslash that starts none stays."""

    def resolve(escape: re.Match[str]) -> str:
        if escape[2]:
            return _ESCAPED.get(escape[2], escape[0])
        return chr(int(escape[1], 16)) if escape[1] else json.loads(f'"{escape[0]}"')

    return _ESCAPE.sub(resolve, text)
