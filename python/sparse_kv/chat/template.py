"""Renders conversations through a model's chat template, so that every message reaches the prompt."""

import dataclasses
import inspect
import itertools
import os
import re
from collections.abc import Mapping
from typing import Any

from sparse_kv.chat.dates import DatePins
from sparse_kv.chat.formats import Functions, find_format
from sparse_kv.chat.messages import Message, joined, plain_messages
from sparse_kv.chat.tokens import Encoder

DATE_CALL = re.compile(r"""strftime_now\(\s*((["'])(.*?)\2)\s*\)""")
DOCUMENT = "DOCUMENT-GOES-HERE"  # stands for a text whose tokens are known already
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
PROBE = re.compile(r"probe\d+x")
PROBE_FUNCTION = {"name": "f", "description": "A tool.", "parameters": {"type": "object", "properties": {}}}


class Template:
    """A chat template, and what it cannot hold.

    Templates drop or refuse some kinds of message. Short probe conversations show which, and `render` rewrites those
    kinds, and no others, into kinds that the template keeps.
    """

    def __init__(self, tokenizer: Any, encoder: Encoder, cache_dir: str | os.PathLike[str] | None) -> None:
        self._tokenizer, self._encoder = tokenizer, encoder
        source = str(tokenizer.chat_template)
        self._dates = DatePins(cache_dir) if DATE_CALL.search(source) else None
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages", "pinned_dates"}
        self._as_parts = False
        if not self._keeps("user"):  # some templates read a content only as a list of parts
            self._as_parts = True
            self._as_parts = self._keeps("user")
        text, words = self._probe("user")
        self._drops_all = bool(text) and words[0] not in text

        self.format = find_format(self._probe("user", tools=True)[0] + self._probe("user call tool", tools=True)[0])
        opener = (self.format.reasoning or ("",))[0]
        self.reasons = opener in source or not self.format.reasons_first  # whether the model may open reasoning
        if not self.reasons and opener not in encoder.markers:
            self.format = dataclasses.replace(self.format, reasoning=None)

        self._keeps_system = self._keeps("system user")
        self._keeps_later_system = self._keeps("user assistant system user assistant user")
        self._keeps_repeats = self._keeps("user user assistant assistant user")
        self._keeps_calls = "probe1x" in self._probe("user call tool", tools=True)[0]
        self._keeps_results = "probe2x" in self._probe("user call tool", tools=True)[0]
        self._keeps_parallel = self._keeps("user call+call tool tool", tools=True)
        self._keeps_text_with_calls = self._keeps("user assistant+call tool assistant user", tools=True)
        self._keeps_bare_tools = bool(self._probe("user", tools=True, function={"name": "f"})[0])
        efforts = [effort for effort in EFFORTS if self._probe("user", reasoning_effort=effort)[0]]
        self._efforts = efforts if 0 < len(efforts) < len(EFFORTS) else ["low", "medium", "high"]

        ending = encoder.encode(self._probe("user")[0].rpartition("probe0x")[2]).tolist()
        # The tokens that end a message, from the first marker on.
        self.message_end = list(itertools.dropwhile(lambda token: token not in encoder.markers.values(), ending))

    def thinking_options(self, thinking: bool | None, effort: str | None) -> dict[str, Any]:
        """Wishes about reasoning, under the names that templates read, with the nearest effort that this one takes."""
        if effort not in (None, *EFFORTS):
            raise ValueError(f"reasoning_effort is {effort!r:.40}, and needs one of {', '.join(EFFORTS)}")
        if thinking is None and effort is not None:
            thinking = effort != "none"
        options: dict[str, Any] = {} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}
        if effort := "none" if thinking is False else effort:
            wanted = EFFORTS.index(effort)
            options["reasoning_effort"] = min(reversed(self._efforts), key=lambda x: abs(EFFORTS.index(x) - wanted))
        return options

    def render(self, messages: list[Message], functions: Functions, options: Mapping[str, Any], prefill: bool) -> str:
        """The prompt for `Encoder.encode`. With `prefill` it ends inside the last message."""
        if self._drops_all:
            raise ValueError("the model's chat template leaves users' messages out of the prompt")
        if reserved := sorted(options.keys() & self._reserved - {"documents"}):
            raise ValueError(f"the template's options cannot set {', '.join(reserved)}")
        defaults = {} if self._keeps_bare_tools else PROBE_FUNCTION | {"description": ""}
        tools = [{"type": "function", "function": {**defaults, **function}} for function in functions.values()]
        source = self._tokenizer.get_chat_template(None, tools or None)
        options = self._encoder.escape(dict(options))
        if self._dates is not None:
            date = self._dates.date(messages, tools)
            options["pinned_dates"] = {call[3]: date.strftime(call[3]) for call in DATE_CALL.finditer(source)}
            source = DATE_CALL.sub(r"pinned_dates[\1]", source)
        fitted = self._fit([self._escaped(message) for message in messages])
        try:
            text = self._apply(
                fitted,
                tools=self._encoder.escape(tools) or None,
                chat_template=source,
                add_generation_prompt=not prefill,
                continue_final_message=prefill,
                **options,
            )
        except Exception as error:  # a template is a program, and can raise anything
            cause = str(error).partition("\n")[0][:200]
            raise ValueError(f"the model's chat template refuses this conversation: {cause}") from None
        if missing := [name for name in functions if name not in text]:
            raise ValueError(f"the model's chat template leaves the tool {missing[0]!r} out of the prompt")
        return text

    def _apply(self, messages: list[Message], **options: Any) -> str:
        if self._as_parts:
            messages = [x | {"content": [{"type": "text", "text": x["content"]}]} for x in messages]
        return self._tokenizer.apply_chat_template(messages, tokenize=False, **options)

    def _escaped(self, message: Message) -> Message:
        """Escapes every marker but those around the reasoning that an assistant's text begins with."""
        escaped, reasoning = self._encoder.escape(message), self.format.reasoning
        if message["role"] == "assistant" and reasoning and message["content"].lstrip().startswith(reasoning[0]):
            for marker in reasoning:
                escaped["content"] = escaped["content"].replace(self._encoder.escape(marker), marker, 1)
        return escaped

    def _fit(self, messages: list[Message]) -> list[Message]:
        if not self._keeps_calls:
            messages = [self._calls_as_text(message) for message in messages]
        else:
            if not self._keeps_text_with_calls:
                messages = [part for message in messages for part in _text_apart(message)]
            if not self._keeps_parallel:
                messages = _one_call_each(messages)
        for i, message in enumerate(messages):
            kept = {"system": self._keeps_later_system if i else self._keeps_system, "tool": self._keeps_results}
            if not kept.get(message["role"], True):
                messages[i] = {"role": "user", "content": message["content"]}
        if self._keeps_repeats:
            return messages
        fitted = []
        for role, group in itertools.groupby(messages, lambda x: None if "tool_calls" in x else x["role"]):
            run = list(group)
            fitted += [joined(role, run)] if role in ("user", "assistant") and len(run) > 1 else run
        return fitted

    def _calls_as_text(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        if (syntax := self.format.calls) is None or syntax.arguments != "json":
            raise ValueError("the model's chat template has no place for an assistant's tool_calls; leave them out")
        parts = [message["content"], *(syntax.write(**call["function"]) for call in message.pop("tool_calls"))]
        return message | {"content": "\n".join(filter(None, parts))}

    def _keeps(self, roles: str, *, tools: bool = False) -> bool:
        """Whether the template writes all that the messages hold, in order."""
        text, words = self._probe(roles, tools=tools)
        found = list(dict.fromkeys(PROBE.findall(text)))
        return sorted(found) == words if tools else found == words  # text may follow its message's calls

    def _probe(
        self, roles: str, *, tools: bool = False, function: Mapping[str, Any] = PROBE_FUNCTION, **options: Any
    ) -> tuple[str, list[str]]:
        """Renders messages that each hold a word of their own. Returns the text, or "" if refused, and the words."""
        words: list[str] = []
        messages: list[Message] = []
        for parts in roles.split():
            message: Message = {"role": "assistant", "tool_calls": []}
            for part in parts.split("+"):
                words.append(f"probe{len(words)}x")
                if part == "call":
                    call = {"name": "f", "arguments": {"a": words[-1]}}
                    message["tool_calls"].append({"id": f"call{len(words):05}", "function": call})
                else:
                    message |= {"role": part, "content": words[-1]}
            messages.append(message)
        ids = (call["id"] for message in messages for call in message["tool_calls"])
        messages = [x | {"tool_call_id": next(ids)} if x["role"] == "tool" else x for x in messages]
        listed = [{"type": "function", "function": function}] if tools else None
        try:
            return self._apply(plain_messages(messages), tools=listed, **options), words
        except Exception:
            return "", words


def _text_apart(message: Message) -> list[Message]:
    if "tool_calls" not in message or not message["content"]:
        return [message]
    return [{"role": "assistant", "content": message["content"]}, message | {"content": ""}]


def _one_call_each(messages: list[Message]) -> list[Message]:
    """Turns parallel calls and their results into a call, its result, the next call, and so on."""
    split: list[Message] = []
    waiting: list[Message] = []
    for message in messages:
        if message["role"] == "tool":
            split += [message, *waiting[:1]]
            waiting = waiting[1:]
        else:
            first, *others = message.get("tool_calls", [None])
            split += [*waiting, message | {"tool_calls": [first]} if others else message]
            waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in others]
    return split + waiting
