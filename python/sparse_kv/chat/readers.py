"""Reads one tool call from an answer. A slip is mended where only one call can be meant, and raises otherwise."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sparse_kv.chat.literals import read_members, read_value
from sparse_kv.chat.schemas import at, typed, types_of

Functions = Mapping[str, Mapping[str, Any]]
# Takes the text, the match of a call's head and the tools. Gives the name, the arguments and their end, or raises.
Reader = Callable[[str, re.Match[str], Functions], tuple[Any, Any, int]]


def read_object(text: str, head: re.Match[str], functions: Functions) -> tuple[Any, Any, int]:
    """Reads a call that is one JSON object, with the name inside it."""
    call, end = read_value(text, head.end())
    arguments = at(call, "arguments" if at(call, "parameters") is None else "parameters")
    if arguments is None and isinstance(call, dict) and call.keys() - {"name", "arguments", "parameters", "type", "id"}:
        raise ValueError("the arguments are not in their place")
    return at(call, "name"), json.loads(arguments) if isinstance(arguments, str) else arguments, end


def read_named(text: str, head: re.Match[str], functions: Functions) -> tuple[Any, Any, int]:
    """Reads a call whose head has the name, and whose arguments follow in braces."""
    return head["name"], *read_value(text, head.end())


def read_python(text: str, head: re.Match[str], functions: Functions) -> tuple[Any, Any, int]:
    """Reads a call with keyword arguments, as in Python."""
    return head["name"], *read_members(text, head.end(), ")")


@dataclass(frozen=True, kw_only=True)
class Tags:
    """A syntax that writes each argument between tags, and its strings without quotes."""

    key: str  # a regex: what opens a value, with the group `key`
    value_end: str
    start: str  # what opens a call
    end: str  # what ends a call's arguments
    padded: bool  # whether a line break stands on each side of a value

    def read(self, text: str, head: re.Match[str], functions: Functions) -> tuple[Any, Any, int]:
        """Reads a call. The tool's schema decides each argument's type."""
        schema, position = at(functions, head["name"], "parameters"), head.end()
        keys, arguments = re.compile(rf"\s*{self.key}"), dict[str, Any]()
        properties = at(schema, "properties")
        while opened := keys.match(text, position):
            if (key := opened["key"]) in arguments:
                raise ValueError("an argument is repeated")
            others = properties.keys() - {key, *arguments} if isinstance(properties, Mapping) else set()
            end, position = self._value_end(text, opened.end(), others)
            value = text[opened.end() : end]
            value = value.removeprefix("\n") if self.padded else value
            value = value.removesuffix("\n") if self.padded or end == position else value
            arguments[key] = typed(value, types_of(at(properties, key), schema))
        if not (ending := re.compile(rf"\s*(?:(?=</tool_call>)|{self.end})").match(text, position)):
            raise ValueError("the call has no end")
        return head["name"], arguments, ending.end()

    def _value_end(self, text: str, start: int, others: set[str]) -> tuple[int, int]:
        """Finds where a value ends, and where its end tag does. `others` are the arguments that may still come.

        Without its end tag, a value ends at one of those or with the call. Tags that pair up inside it are its text.
        """
        tags = re.compile(f"{self.key}|(?P<close>{self.value_end})|(?P<start>{self.start})|{self.end}")
        goes_on = re.compile(rf"\s*(?:{self.key}|{self.end}|</tool_call>)")
        call_ends = re.compile(rf"\s*(?:</tool_call>\s*)?(?:<tool_call>|{self.start}|\Z)")
        inner_values = inner_calls = 0
        for tag in tags.finditer(text, start):
            on_its_own = text[tag.start() - 1] == "\n" or not (self.padded and text.startswith("\n", start))
            if tag["key"]:
                if on_its_own and tag["key"] in others and not (inner_values or inner_calls):
                    return tag.start(), tag.start()
                inner_values += on_its_own
            elif tag["close"]:
                if not inner_values and goes_on.match(text, tag.end()):
                    return tag.span()
                inner_values = max(inner_values - 1, 0)
            elif tag["start"]:
                inner_calls += 1
            elif inner_calls:
                inner_calls -= 1
            elif call_ends.match(text, tag.end()):
                if inner_values or self.value_end in text[start : tag.start()]:
                    break
                return tag.start(), tag.start()
        raise ValueError("an argument has no end")


QWEN_TAGS = Tags(
    key=r"<parameter=(?P<key>[^>\n]+)>",
    value_end="</parameter>",
    start="<function=",
    end="</function>",
    padded=True,
)
GLM_TAGS = Tags(
    key=r"<arg_key>(?P<key>[^<\n]+)</arg_key>\s*<arg_value>",
    value_end="</arg_value>",
    start="<tool_call>",
    end="</tool_call>",
    padded=False,
)
