"""How each family of models writes its reasoning and its tool calls."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sparse_kv.chat.schemas import at, typed, types_of

Functions = Mapping[str, Mapping[str, Any]]
# Takes the text, the match of a call's head and the tools. Gives the name, the arguments and their end, or raises.
Reader = Callable[[str, re.Match[str], Functions], tuple[Any, Any, int]]

GEMMA_QUOTE = '<|"|>'
_JSON = json.JSONDecoder(strict=False)  # models leave line breaks unescaped
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))", re.S)
_FUNCTION_END = re.compile(r"\s*</function>")
_GEMMA_BODY = re.compile(r'(?:<\|"\|>.*?<\|"\|>|[^<])*+', re.S)
_GEMMA_WORD = re.compile(r'<\|"\|>(.*?)<\|"\|>|("(?:\\.|[^"\\])*")|([^\s{}\[\],:<"][^{}\[\],:<"]*)(?=:)', re.S)


def _read_object(text: str, head: re.Match[str], functions: Functions) -> tuple[Any, Any, int]:
    call, end = _JSON.raw_decode(text, head.end())
    arguments = at(call, "arguments" if at(call, "parameters") is None else "parameters")
    return at(call, "name"), json.loads(arguments) if isinstance(arguments, str) else arguments, end


def _read_json(text: str, head: re.Match[str], functions: Functions) -> tuple[Any, Any, int]:
    return head["name"], *_JSON.raw_decode(text, head.end())


def _read_xml(text: str, head: re.Match[str], functions: Functions) -> tuple[Any, Any, int]:
    schema, arguments, position = at(functions, head["name"], "parameters"), {}, head.end()
    while parameter := _PARAMETER.match(text, position):
        key, value = parameter.groups()
        arguments[key], position = typed(value, types_of(at(schema, "properties", key), schema)), parameter.end()
    if not (end := _FUNCTION_END.match(text, position)):
        raise ValueError("the call has no end")
    return head["name"], arguments, end.end()


def _read_gemma(text: str, head: re.Match[str], functions: Functions) -> tuple[Any, Any, int]:
    body = _GEMMA_BODY.match(text, head.end())
    assert body is not None  # it can be empty
    quoted = _GEMMA_WORD.sub(lambda word: word[2] or json.dumps(word[3] or word[1]), body[0])
    return head["name"], json.loads(quoted), body.end()


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """One way to write tool calls. In `opens`, markers stand unescaped: see `Format`."""

    signature: str  # a regex that finds this syntax in a rendered conversation with a call
    opens: str  # a regex: where the calls begin in an answer
    head: str  # a regex: one call, up to where `read` starts
    read: Reader
    closer: str  # what ends a call, or "" if the answer's end does
    # A call as the model writes it, for grammars and for templates that drop calls:
    before: str  # NAME stands for the function's name
    after: str = ""
    arguments: str = "json"  # or "xml" or "gemma"
    separator: str | None = None  # between calls, or None if an answer is one call and nothing else
    text_excludes: str | None = None  # a regex: how a call starts, if with no marker

    def write(self, name: str, arguments: Any) -> str:
        """A call whose arguments are JSON."""
        return self.before.replace("NAME", name) + json.dumps(arguments, ensure_ascii=False) + self.after


@dataclass(frozen=True, kw_only=True)
class Format:
    """A family's answers. A marker in `skips` or `calls.opens` matches its token, or its text if it is no token."""

    name: str
    markers: tuple[str, ...] = ("<think>", "</think>", "<tool_call>", "</tool_call>")
    calls: CallSyntax | None = None
    reasoning: tuple[str, str] | None = ("<think>", "</think>")
    reasons_first: bool = True  # later in an answer, the marker is something that the model is writing about
    next_message: str = ""  # between the reasoning and what follows
    answer: str = ""  # before the answer's text
    skips: str | None = None  # a regex: headers that are no part of the text


_NEXT = "(?:<|start|>assistant)?"
FORMATS = (
    Format(
        name="Qwen XML",
        calls=CallSyntax(
            signature=r"<tool_call>\s*<function=",
            opens=r"\s{0,4}<tool_call>",
            head=r"<tool_call>\s*(?:<function=(?P<name>[^>\n]+)>)?",
            read=_read_xml,
            closer="</tool_call>",
            before="<tool_call>\n<function=NAME>\n",
            after="</function>\n</tool_call>",
            arguments="xml",
            separator="\n",
        ),
    ),
    Format(
        name="Hermes JSON",
        calls=CallSyntax(
            signature=r'<tool_call>\s*\{\s*"name"',
            opens=r"\s{0,4}<tool_call>",
            head=r"<tool_call>\s*",
            read=_read_object,
            closer="</tool_call>",
            before='<tool_call>\n{"name": "NAME", "arguments": ',
            after="}\n</tool_call>",
            separator="\n",
        ),
    ),
    Format(
        name="Llama 3",
        markers=("<think>", "</think>", "<|python_tag|>"),
        calls=CallSyntax(
            signature=r'<\|end_header_id\|>\s*\{"name": "\w+", "parameters"',
            opens=r'<|python_tag|>|\A\s*\{\s*"(?:name|type)"',
            head=r"(?:<\|python_tag\|>|;)?\s*(?=\{)",
            read=_read_object,
            closer="",
            before='{"name": "NAME", "parameters": ',
            after="}",
            text_excludes=r'\s*\{\s*"(name|type)"',
        ),
    ),
    Format(
        name="Gemma 4",
        markers=("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", GEMMA_QUOTE),
        reasoning=("<|channel>thought", "<channel|>"),
        reasons_first=False,
        calls=CallSyntax(
            signature=r"<\|tool_call>call:",
            opens=r"\s{0,4}<|tool_call>",
            head=r"<\|tool_call>(?:call:(?P<name>[^\s{]+))?",
            read=_read_gemma,
            closer="<tool_call|>",
            before="<|tool_call>call:NAME",
            after="<tool_call|>",
            arguments="gemma",
            separator="",
        ),
    ),
    Format(
        name="Harmony",
        markers=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
        reasoning=("<|channel|>analysis<|message|>", "<|end|>"),
        reasons_first=False,
        next_message="<|start|>assistant",
        answer="<|channel|>final<|message|>",
        skips=rf"{_NEXT}<|channel|>(?:final|commentary)(?: ?<|constrain|>\w+)?<|message|>",
        calls=CallSyntax(
            signature=r"to=functions\.\w+<\|channel\|>",
            opens=rf"(?:\A|<|start|>assistant|{_NEXT}<|channel|>\w+) to=",
            head=r"(?s).*? to=(?:functions\.)?(?P<name>[^\s<]+).*?<\|message\|>\s*",
            read=_read_json,
            closer="",
            before="<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
        ),
    ),
)


def find_format(rendered: str) -> Format:
    """The format of a template that wrote `rendered`, a conversation with tools. An unknown one has no `calls`."""
    known = (x for x in FORMATS if x.calls is not None and re.search(x.calls.signature, rendered))
    return next(known, Format(name="unknown"))
