"""Writes what an answer may be as a grammar, in llguidance's Lark syntax."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from llguidance import LLMatcher

from sparse_kv.chat.formats import CallSyntax, Format
from sparse_kv.chat.literals import GEMMA_QUOTE
from sparse_kv.chat.readers import Functions
from sparse_kv.chat.schemas import MAX_VALUES, check_size, simplified, types_of

# Unbounded white space lets a weak model pad for ever. Calls are spaced as templates write them back.
ANSWER_SPACING = {"whitespace_pattern": r"[ \n\t]{1,32}"}
CALL_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment", "$defs"}
ANY_TEXT = "/(?s:.*)/"
SINGLE_QUOTED = r"/'([^'\\]|\\.)*'/"
PYTHON_WORDS = {"boolean": '"True" | "False"', "null": '"None"'}


def json_rule(schema: Any, spacing: Mapping[str, Any] = ANSWER_SPACING) -> str:
    """The expansion for JSON that follows `schema`."""
    text = json.dumps({**schema, "x-guidance": spacing}, allow_nan=False)
    check_size(text)
    return f"%json {json.dumps(simplified(json.loads(text)))}"


def cause_of(error: str) -> str:
    """An error of llguidance's, without its place in a grammar that the user never saw."""
    return error.strip().partition("\n")[0].rpartition("failed to compile JSON schema: ")[2][:300]


class AnswerGrammar:
    """Builds one answer's grammar. Methods return expansions, and collect the rules that those refer to."""

    def __init__(self, format: Format, markers: Mapping[str, int]) -> None:
        self._format = format
        self._tokens = {marker: markers[marker] for marker in format.markers if marker in markers}
        self._rules: list[str] = []
        self._has_any, self._values = False, 0

    def lark(self, start: str) -> str:
        lead = f"{self._literal(self._format.lead)}? " if self._format.lead else ""
        return "\n".join([f"start: {lead}{start}", *self._rules])

    def reasoning(self, *, opened: bool) -> str:
        """Free reasoning: optional, unless the prompt has `opened` it."""
        assert self._format.reasoning is not None
        opener, closer = self._format.reasoning
        gap = self._literal(self._format.next_message) or r"/\n{1,2}/?"
        rest = f"{self._text_until(closer)} {gap}"
        return rest if opened else f"({self._literal(opener)} {rest})?"

    def answer(self, schema: Any, *, begun: bool) -> str:
        """The answer's text: free, or JSON if there is a `schema`."""
        head = "" if begun else self._literal(self._format.answer)
        if schema is not None:
            return f"{head} {self._rule(json_rule(schema))}"
        excluded = self._format.calls and self._format.calls.text_excludes
        self._rules.append("ANSWER: /(?s:.+)/" + (f" & ~/{excluded}(?s:.*)/" if excluded else ""))
        return f"{head} ANSWER?"

    def calls(self, functions: Functions, *, forced: bool, parallel: bool, after_text: bool) -> str:
        """Calls of any of `functions`. Arguments follow the schema if a tool is strict or a call is `forced`."""
        syntax = self._format.calls
        assert syntax is not None
        start, end = syntax.brackets
        opener = next((marker for marker in self._format.markers if (start or syntax.before).startswith(marker)), "")
        options = []
        for name, function in functions.items():
            head = self._literal(syntax.before.removeprefix(opener).replace("NAME", name))
            options.append(f"{head} {self._arguments(syntax, function, forced)} {self._literal(syntax.after)}")
        call = self._rule(" | ".join(options))
        if syntax.separator is None:
            return f"{self._literal(opener)} {call}"
        first = self._text_until(opener) if after_text else self._literal(opener)
        others = f"({self._literal(syntax.separator + ('' if start else opener))} {call})*" if parallel else ""
        ending = '"\\n"?' if syntax.separator == "\n" else self._literal(end)  # Nemotron ends every call with one
        return f"{first} {self._literal(start.removeprefix(opener))} {call} {others} {ending}"

    def _arguments(self, syntax: CallSyntax, function: Mapping[str, Any], forced: bool) -> str:
        """Follows the tool's schema if that is asked for and possible. Only a strict tool insists."""
        if forced or function.get("strict"):
            schema = {"type": "object", **function.get("parameters", {"additionalProperties": False})}
            try:
                self._checked_json(schema)
                if schema["type"] != "object":
                    raise ValueError("its type needs to be object")
                return self._object(syntax, simplified(schema))
            except ValueError as cause:
                if function.get("strict"):
                    raise ValueError(f"the strict tool {function['name']!r} has an unusable schema: {cause}") from None
        return self._object(syntax, {"type": "object"})

    def _checked_json(self, schema: Mapping[str, Any]) -> str:
        self._values += check_size(json.dumps(schema))
        if self._values > 2 * MAX_VALUES:
            raise ValueError(f"the tools' schemas need at most {2 * MAX_VALUES:,} JSON values in all")
        expansion = json_rule(schema, CALL_SPACING)
        if error := LLMatcher.validate_grammar(f"start: {expansion}"):
            raise ValueError(cause_of(error))
        return expansion

    def _object(self, syntax: CallSyntax, schema: Mapping[str, Any]) -> str:
        if syntax.arguments == "json":
            return self._rule(json_rule(schema, CALL_SPACING))
        if syntax.arguments == "python":
            return self._keywords(schema)
        return self._gemma_value(schema) if syntax.arguments == "gemma" else self._tagged(*syntax.tags, schema)

    def _keywords(self, schema: Mapping[str, Any]) -> str:
        """A Python call's arguments. Their values are JSON, or Python's own words and plain strings."""

        def member(key: str, value: Any) -> str:
            options = []
            for option in _options(value):
                options.append(self._rule(self._checked_json({"$defs": schema.get("$defs", {}), **option})))
                if option.keys() - ANNOTATIONS <= {"type"}:
                    own = PYTHON_WORDS | {"string": SINGLE_QUOTED}
                    options += [own[kind] for kind in own if option.get("type", kind) == kind]
            return f"{key} ({' | '.join(options)})"

        if (properties := _properties(schema)) is None:
            return _any_number(self._rule(member(r"/[\w-]+=/", {})), ", ")
        return self._members(schema, list(properties), lambda x: member(self._literal(f"{x}="), properties[x]), ", ")

    def _tagged(self, start: str, end: str, schema: Mapping[str, Any]) -> str:
        if (properties := _properties(schema)) is None:
            before, after = map(self._literal, start.split("KEY"))
            return rf"({before} /[^<>\n]+/ {after} {self._text_until(end)})*"
        parameters = []
        for key, value in properties.items():
            options = []
            for option in _options(value):
                if "string" not in (types_of(option, schema) or {"string"}):
                    option = {"$defs": schema.get("$defs", {}), **option}
                    options.append(f"{self._rule(self._checked_json(option))} {self._literal(end)}")
                else:
                    options.append(self._string(option, end))
            optional = "" if key in schema.get("required", ()) else "?"
            parameters.append(f"({self._literal(start.replace('KEY', key))} ({' | '.join(options)})){optional}")
        return " ".join(parameters)

    def _gemma_value(self, schema: Any) -> str:
        options = []
        for option in _options(schema):
            types = types_of(option, {})
            if not types:
                _only(option)
                options.append(self._any_gemma_value())
            elif "string" in types:
                options.append(f"{self._literal(GEMMA_QUOTE)} {self._string(option, GEMMA_QUOTE)}")
            elif "array" in types:
                _only(option, "type", "items")
                item = self._gemma_value(option.get("items", {}))
                options.append(f'"[" {_any_number(item, ",")} "]"')
            elif "object" in types:
                options.append(f'"{{" {self._gemma_members(option)} "}}"')
            else:
                options.append(self._rule(json_rule(option, CALL_SPACING)))
        return self._rule(" | ".join(options))

    def _gemma_members(self, schema: Mapping[str, Any]) -> str:
        if (properties := _properties(schema)) is None:
            return _any_number(f"/[^\\s{{}}\\[\\](),:=<\"']+:/ {self._any_gemma_value()}", ",")
        keys = sorted(properties, key=str.lower)  # as the template writes them
        return self._members(
            schema, keys, lambda x: f"{self._literal(x + ':')} {self._gemma_value(properties[x])}", ","
        )

    def _members(self, schema: Mapping[str, Any], keys: list[str], member: Callable[[str], str], comma: str) -> str:
        """The members of `keys`, in that order and each once at most, with all that the schema requires."""
        required = set(schema.get("required", ()))

        def rules(keys: list[str]) -> tuple[str, str]:
            """At least one of these members at the start, and any of them after another member."""
            if len(keys) == 1:
                own = self._rule(member(keys[0]))
                return own, f'("{comma}" {own})' + ("" if keys[0] in required else "?")
            half = len(keys) // 2  # a chain of rules would overflow llguidance's stack
            (first, early), (second, late) = rules(keys[:half]), rules(keys[half:])
            skipped = f" | {second}" if required.isdisjoint(keys[:half]) else ""
            return self._rule(f"{first} {late}{skipped}"), self._rule(f"{early} {late}")

        return rules(keys)[0] + ("" if required else "?") if keys else ""

    def _any_gemma_value(self) -> str:
        if not self._has_any:
            self._has_any = True
            kinds = ["string", "array", "object", "number", "boolean", "null"]
            self._rules.append(f"any: {self._gemma_value({'type': kinds})}")
        return "any"

    def _string(self, schema: Mapping[str, Any], end: str) -> str:
        """A string without JSON's quotes and escapes, and then `end`."""
        _only(schema, "type", "enum", "const")
        choices = [schema["const"]] if "const" in schema else schema.get("enum")
        if choices is None:
            return self._text_until(end)
        if not (literals := [self._literal(choice + end) for choice in choices if isinstance(choice, str)]):
            raise ValueError("an enum of type string needs a string")
        return f"({' | '.join(literals)})"

    def _text_until(self, end: str) -> str:
        if end.startswith(tuple(self._tokens)):
            return f"{ANY_TEXT} {self._literal(end)}"
        return self._rule(f"{ANY_TEXT} {json.dumps(end)}", "[lazy]")

    def _literal(self, text: str) -> str:
        parts = re.split(f"({'|'.join(map(re.escape, self._tokens)) or '(?!)'})", text)
        written = (f"<[{self._tokens[x]}]>" if x in self._tokens else json.dumps(x, ensure_ascii=False) for x in parts)
        return " ".join(part for part in written if part != '""')

    def _rule(self, expansion: str, options: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{options}: {expansion}")
        return name


def _any_number(member: str, comma: str) -> str:
    return f'({member} ("{comma}" {member})*)?'


def _options(schema: Any) -> list[Mapping[str, Any]]:
    """The alternatives of a union, each with one type."""
    if not isinstance(schema, Mapping):
        if schema is not True:
            raise ValueError("a value that nothing satisfies cannot be enforced in this model's tool calls")
        return [{}]
    if "anyOf" in schema:
        _only(schema, "anyOf")
        return [option for choice in schema["anyOf"] for option in _options(choice)]
    kinds = schema.get("type")
    return [{**schema, "type": kind} for kind in dict.fromkeys(kinds)] if isinstance(kinds, list) else [schema]


def _properties(schema: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """An object's properties, or None if it takes any."""
    _only(schema, "type", "properties", "required", "additionalProperties")
    properties = dict(schema.get("properties", {}))
    properties |= {key: True for key in schema.get("required", ()) if key not in properties}
    return properties if properties or schema.get("additionalProperties", True) is not True else None


def _only(schema: Mapping[str, Any], *keywords: str) -> None:
    if others := sorted(schema.keys() - ANNOTATIONS - set(keywords)):
        raise ValueError(f"{', '.join(others)} cannot be enforced in this model's tool calls")
