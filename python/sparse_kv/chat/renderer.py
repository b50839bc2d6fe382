"""Runs a chat template, and checks what it writes by giving it messages that each hold a word of their own."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

from sparse_kv.chat.formats import CallSyntax
from sparse_kv.chat.messages import Message, plain_messages

WORD = re.compile(r"probe\d+x")
THOUGHT = "probe-thought"
PROBE_FUNCTION = {"name": "f", "description": "A tool.", "parameters": {"type": "object", "properties": {}}}


class Renderer:
    """A tokenizer's chat template.

    A probe is a conversation given by its roles, such as "user think+assistant+call tool". A `+` joins the parts of one
    message: its reasoning, its text and its calls.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.syntax: CallSyntax | None = None  # for messages with a "preamble"
        self._as_parts, self._closed = False, tuple[str, ...]()
        if not self.holds("user"):  # some templates read a content only as a list of parts
            self._as_parts = True
            self._as_parts = self.holds("user")
        ends = (self.probe(roles, tools="call" in roles) for roles in ("user assistant", "user call"))
        opened = self.probe("user", add_generation_prompt=True).rstrip()
        # How a prompt ends if the model's turn is over, as far as the template tells that from an open one.
        self._closed = tuple(
            end for text in ends if (end := text.partition("probe1x")[2].strip()) and not opened.endswith(end)
        )

    def render(self, messages: list[Message], **options: Any) -> str:
        """Applies the template. A message's "preamble" is the text beside its calls, and is put in before them."""
        given = [x | {"content": [{"type": "text", "text": x["content"]}]} if self._as_parts else x for x in messages]
        text = self._tokenizer.apply_chat_template(given, tokenize=False, **options)
        if not any("preamble" in message for message in messages):
            return text
        assert self.syntax is not None and self.syntax.preamble is not None
        opener, wording = self.syntax.preamble
        preambles = [
            wording.format(message["preamble"]) if "preamble" in message and not i else ""
            for message in messages
            for i, _ in enumerate(message.get("tool_calls", ())[: 1 if self.syntax.brackets[0] else None])
        ]
        start, *calls = text.rsplit(opener, len(preambles))
        return start + "".join(preamble + opener + call for preamble, call in zip(preambles, calls, strict=True))

    def fault(self, messages: list[Message], **options: Any) -> str | None:
        """Says what the template does wrong with messages of these kinds in this order, if anything. It may raise."""
        worded, roles = _with_words(messages)
        text = self.render(worded, **options)
        found = dict.fromkeys(WORD.findall(text))
        for (word, role), written in itertools.zip_longest(roles.items(), found):
            if word != written:
                return f"moves one of the {role}'s messages" if word in found else f"leaves {role}s' messages out"
        is_over = options.get("add_generation_prompt") and text.rstrip().endswith(self._closed)
        return "does not open the model's turn" if is_over else None

    def holds(self, roles: str, *, tools: bool = False, call_id: str = "call") -> bool:
        """Whether the template writes all of a probe, in order, and then opens the model's turn."""
        try:
            listed = _listed(PROBE_FUNCTION) if tools else None
            return not self.fault(_conversation(roles, call_id), tools=listed, add_generation_prompt=True)
        except Exception:  # a template is a program, and can raise anything
            return False

    def probe(
        self, roles: str, *, tools: bool = False, function: Mapping[str, Any] = PROBE_FUNCTION, **options: Any
    ) -> str:
        """Renders a probe, whose texts and calls hold probe0x, probe1x and so on. Returns "" if it is refused."""
        try:
            listed = _listed(function) if tools else None
            return self.render(_with_words(_conversation(roles))[0], tools=listed, **options)
        except Exception:
            return ""


def _listed(function: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [{"type": "function", "function": function}]


def _conversation(roles: str, call_id: str = "call") -> list[Message]:
    messages: list[Message] = []
    ids, unanswered = (f"{call_id}{i:05}" for i in itertools.count()), list[str]()
    for parts in roles.split():
        message: Message = {"role": "assistant", "tool_calls": []}
        for part in parts.split("+"):
            if part == "call":
                unanswered.append(next(ids))
                message["tool_calls"].append({"id": unanswered[-1], "function": {"name": "f"}})
            elif part == "think":
                message["reasoning_content"] = THOUGHT
            else:
                message |= {"role": part, "content": "text"}
        if message["role"] == "tool":
            message["tool_call_id"] = unanswered.pop(0) if unanswered else next(ids)
        messages.append(message)
    return plain_messages(messages)


def _with_words(messages: list[Message]) -> tuple[list[Message], dict[str, str]]:
    """Replaces each text and each call's arguments by a word. Returns the messages, and each word's role, in order."""
    roles: dict[str, str] = {}

    def word(role: str) -> str:
        roles[new := f"probe{len(roles)}x"] = role
        return new

    worded = []
    for message in messages:
        role = message["role"]
        own: Message = {key: THOUGHT for key in ("reasoning_content", "thinking") if key in message}
        own |= {key: word(role) for key in ("content", "preamble") if message.get(key)}
        calls = [
            call | {"function": {"name": "f", "arguments": {"a": word(role)}}} for call in message.get("tool_calls", ())
        ]
        worded.append(message | own | ({"tool_calls": calls} if calls else {}))
    return worded, roles
