"""How each family of models writes its reasoning and its tool calls."""

import json
import re
from dataclasses import dataclass
from typing import Any

from sparse_kv.chat.literals import GEMMA_QUOTE
from sparse_kv.chat.readers import GLM_TAGS, QWEN_TAGS, Reader, read_named, read_object, read_python

NAME = r"(?P<name>[\w.:/-]+)"


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """One way to write tool calls. In `opens`, markers stand unescaped: see `Format`."""

    signature: str  # a regex that finds this syntax in a rendered conversation with a call
    opens: str  # a regex: where the calls begin in an answer
    head: str  # a regex: one call, up to where `read` starts
    read: Reader
    closer: str  # a regex: what ends a call, or "" if the answer's end does
    unmarked: str | None = None  # a regex: how a call starts without its marker. It must then name one of the tools.
    # A call as the model writes it, for grammars and for templates that drop calls:
    before: str  # NAME stands for the function's name
    after: str = ""
    arguments: str = "json"  # or "tags", "gemma" or "python"
    tags: tuple[str, str] = ("", "")  # around an argument, whose name KEY stands for
    separator: str | None = None  # between calls, or None if an answer is one call and nothing else
    brackets: tuple[str, str] = ("", "")  # around all of an answer's calls
    text_excludes: str | None = None  # a regex: how a call starts, if with no marker
    # For templates that drop or move the text beside calls: how they open calls, and that text as the model writes it.
    preamble: tuple[str, str] | None = None

    def write(self, calls: list[dict[str, Any]]) -> str | None:
        """Writes calls as the model does. Returns None unless their arguments are JSON or Python."""
        if self.arguments not in ("json", "python") or self.separator is None:
            return None
        written = []
        for call in calls:
            arguments = json.dumps(call["arguments"], ensure_ascii=False)
            if self.arguments == "python":
                arguments = ", ".join(f"{key}={_python(value)}" for key, value in call["arguments"].items())
            written.append(self.before.replace("NAME", call["name"]) + arguments + self.after)
        return self.brackets[0] + self.separator.join(written) + self.brackets[1]


def _python(value: Any) -> str:
    return repr(value) if isinstance(value, bool | None) else json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True, kw_only=True)
class Format:
    """A family's answers. A marker in `skips` or `calls.opens` matches its token, or its text if it is no token."""

    name: str
    markers: tuple[str, ...] = ("<think>", "</think>", "<tool_call>", "</tool_call>")
    calls: CallSyntax | None = None
    reasoning: tuple[str, str] | None = ("<think>", "</think>")
    reasons_first: bool = True  # later in an answer, the marker is something that the model is writing about
    lead: str = ""  # what the template writes before each part of an answer
    next_message: str = ""  # between the reasoning and what follows
    answer: str = ""  # before the answer's text
    skips: str | None = None  # a regex: headers that are no part of the text


def _glm(gap: str) -> Format:
    """GLM's format. Up to 4.6 a line break is the `gap` between tags, and from 4.7 nothing is."""
    return Format(
        name="GLM-4",
        markers=(*Format.markers, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        lead=gap,
        calls=CallSyntax(
            signature=rf"<tool_call>\w+{gap}<arg_key>",
            opens=r"\s{0,4}<tool_call>",
            head=rf"<tool_call>\s*{NAME}?",
            read=GLM_TAGS.read,
            closer="</tool_call>",
            before=f"<tool_call>NAME{gap}",
            after="</tool_call>",
            arguments="tags",
            tags=(f"<arg_key>KEY</arg_key>{gap}<arg_value>", f"</arg_value>{gap}"),
            separator=gap,
        ),
    )


_NEXT = "(?:<|start|>assistant)?"
FORMATS = (
    Format(
        name="Qwen XML",
        calls=CallSyntax(
            signature=r"<tool_call>\s*<function=",
            opens=r"\s{0,4}<tool_call>",
            head=r"(?:<tool_call>\s*|(?=<function=))(?:<function=(?P<name>[^>\n]+)>)?",
            read=QWEN_TAGS.read,
            closer="</tool_call>",
            # Not after a <tool_call> that was spelled out, which makes the call a quotation.
            unmarked=r"\s{0,4}(?<!call>)(?<!call>\n)<function=[^>\n]{1,128}>\s{0,4}<(?:parameter=|/function>)",
            before="<tool_call>\n<function=NAME>\n",
            after="</function>\n</tool_call>",
            arguments="tags",
            tags=("<parameter=KEY>\n", "\n</parameter>\n"),
            separator="\n",
        ),
    ),
    Format(
        name="Hermes JSON",
        calls=CallSyntax(
            signature=r'<tool_call>\s*\{\s*"name"',
            opens=r"\s{0,4}<tool_call>",
            head=r"<tool_call>\s*",
            read=read_object,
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
            opens="<|python_tag|>",
            head=r"(?:<\|python_tag\|>|;)?\s*(?=\{)",
            read=read_object,
            closer="",
            unmarked=r'\A\s*\{\s*"(?:name|type)"',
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
            read=read_named,
            closer=r"<tool_call\|>",
            before="<|tool_call>call:NAME",
            after="<tool_call|>",
            arguments="gemma",
            separator="",
            preamble=("<|tool_call>", "{}"),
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
            read=read_named,
            closer="",
            before="<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
            preamble=("<|start|>assistant to=", "<|start|>assistant<|channel|>commentary<|message|>{}<|end|>"),
        ),
    ),
    _glm("\n"),
    _glm(""),
    Format(
        name="Mistral",
        markers=("<think>", "</think>", "[TOOL_CALLS]"),
        calls=CallSyntax(
            signature=r"\[TOOL_CALLS\] ?\[\{",
            opens="[TOOL_CALLS]",
            head=r"\[TOOL_CALLS\]\s*\[?|(?<=,)\s*(?=\{)",
            read=read_object,
            closer=r",|\]",
            before='{"name": "NAME", "arguments": ',
            after="}",
            separator=", ",
            brackets=("[TOOL_CALLS] [", "]"),
            preamble=("[TOOL_CALLS]", " {}"),
        ),
    ),
    Format(
        name="Mistral",  # from its tokenizer's version 11 on
        markers=("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
        reasoning=("[THINK]", "[/THINK]"),
        calls=CallSyntax(
            signature=r"\[TOOL_CALLS\]\w+\[(?:ARGS|CALL_ID)\]",
            opens="[TOOL_CALLS]",
            head=rf"\[TOOL_CALLS\]\s*(?:{NAME}(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?)?",
            read=read_named,
            closer="",
            before="[TOOL_CALLS]NAME[ARGS]",
            separator="",
        ),
    ),
    Format(
        name="LFM2",
        markers=("<think>", "</think>", "<|tool_call_start|>", "<|tool_call_end|>"),
        calls=CallSyntax(
            signature=r"<\|tool_call_start\|>\[\w+\(|<\|tool_list_start\|>",
            opens="<|tool_call_start|>",
            head=rf"(?:<\|tool_call_start\|>\s*\[?|(?<=,))\s*(?:{NAME}\()?",
            read=read_python,
            closer=r"(?:,?\s*\])?\s*<\|tool_call_end\|>|\]|,",
            before="NAME(",
            after=")",
            arguments="python",
            separator=", ",
            brackets=("<|tool_call_start|>[", "]<|tool_call_end|>"),
        ),
    ),
)


def find_format(rendered: str) -> Format:
    """The format of a template that wrote `rendered`, a conversation with tools. An unknown one has no `calls`."""
    known = (x for x in FORMATS if x.calls is not None and re.search(x.calls.signature, rendered))
    return next(known, Format(name="unknown"))
