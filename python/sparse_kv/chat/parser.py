"""Turns a request's outputs into events."""

import json
import re
from collections import deque
from collections.abc import Callable
from typing import Any

from transformers.utils import chat_parsing

from sparse_kv.chat.events import Event, Finish, ReasoningDelta, TextDelta, ToolCall
from sparse_kv.chat.formats import Format, Functions
from sparse_kv.chat.tokens import Encoder
from sparse_kv.engine.outputs import RequestOutput

RAW = {"content_args": {"strip": False}, "repeats": True}


class AnswerParser:
    """Splits one answer into reasoning, text and tool calls, as it arrives.

    A marker counts only if the model generated its token; spelled out, it is text. So each such token is replaced by
    a stand-in, a lone surrogate that decoded text cannot hold, before transformers' parser finds the regions. Calls
    are read when the answer ends, since only then is it known whether the last one was cut off.
    """

    def __init__(
        self, format: Format, encoder: Encoder, functions: Functions, *, parallel: bool, in_reasoning: bool, lead: str
    ) -> None:
        """`lead` is dropped from the start of the answer."""
        self._format, self._functions, self._parallel = format, functions, parallel
        tokens = {marker: encoder.markers[marker] for marker in format.markers if marker in encoder.markers}
        self._stand_ins = {marker: chr(0xD800 + i) for i, marker in enumerate(tokens)}
        self._as_markers = {ord(stand_in): marker for marker, stand_in in self._stand_ins.items()}
        self._as_text = {code: "" if tokens[x] in encoder.special else x for code, x in self._as_markers.items()}
        self._watched = encoder.special | {token: marker for marker, token in tokens.items()}
        self._awaited: deque[str] = deque()  # markers that were generated, and that the text has yet to reach
        self._unread, self._lead = "", lead
        self._regions = chat_parsing.ResponseParser({"start_anchor": "\0", "fields": self._fields()}, prefix="")
        if in_reasoning and format.reasoning:
            self._regions.feed(self._substitute(format.reasoning[0], escape=False))

    def feed(self, output: RequestOutput) -> list[Event]:
        """The events that one more output gives. An output with a `finish_reason` gives `Finish` last."""
        self._awaited.extend(self._watched[token] for token in output.token_ids if token in self._watched)
        if output.text:
            self._unread, self._lead = self._unread + output.text.removeprefix(self._lead), ""
        text = ""
        while self._awaited and self._awaited[0] in self._unread:
            marker = self._awaited.popleft()
            before, _, self._unread = self._unread.partition(marker)
            text += before + self._stand_ins.get(marker, "")
        if not self._awaited or output.finish_reason:
            text, self._unread = text + self._unread, ""
        events = self._deltas(self._regions.feed(text))
        if output.finish_reason:
            events += self._finish(output.finish_reason, cut=output.finish_reason != "stop" or bool(output.stop_string))
        return events

    def _fields(self) -> dict[str, Any]:
        """The regions of an answer, as transformers' response templates describe them."""
        format, fields = self._format, {"text": dict(RAW)}
        if format.skips:
            fields["text"]["close_pattern"] = self._substitute(format.skips)
        if format.reasoning:
            start = r"\A\s*" if format.reasons_first else f"(?:{format.next_message})?"
            opener, closer = rf"{start}{format.reasoning[0]}\n*", rf"\n{{0,4}}{format.reasoning[1]}\n*"
            patterns = {"open_pattern": self._substitute(opener), "close_pattern": self._substitute(closer)}
            fields["reasoning"] = RAW | patterns
        if format.calls and self._functions:
            opener = f"(?P<opener>{self._substitute(format.calls.opens)})"
            fields["calls"] = RAW | {"open_pattern": opener, "transform": ["{opener}", "{content}"]}
        return fields

    def _substitute(self, text: str, escape: bool = True) -> str:
        for marker in self._format.markers:
            text = text.replace(marker, self._stand_ins.get(marker, re.escape(marker) if escape else marker))
        return text

    def _deltas(self, regions: list[dict[str, Any]]) -> list[Event]:
        kinds: dict[str, Callable[[str], Event]] = {"text": TextDelta, "reasoning": ReasoningDelta}
        chunks = [x for x in regions if x["type"] == "region_chunk" and x["field"] in kinds]
        return [kinds[x["field"]](text) for x in chunks if (text := x["text"].translate(self._as_text))]

    def _finish(self, reason: str, cut: bool) -> list[Event]:
        message, regions = self._regions.finalize()
        if cut:  # what was held back may be half a header
            regions = [x for x in regions if x["field"] == "reasoning" or x.get("text", "").isspace()]
        events = self._deltas(regions)
        for opener, rest in message.get("calls", ()):
            events += self._calls((opener + rest).translate(self._as_markers), cut)
        called = reason == "stop" and any(isinstance(event, ToolCall) for event in events)
        return [*events, Finish("tool_calls" if called else reason)]

    def _calls(self, text: str, cut: bool) -> list[Event]:
        """The calls in `text`, and the text between them. From a malformed call on, all is text, or dropped if cut."""
        assert self._format.calls is not None
        heads, position = re.compile(self._format.calls.head), 0
        events: list[Event] = []
        while (head := heads.search(text, position)) and (read := self._call(text, head, cut)):
            events += [*self._between(text[position : head.start()]), read[0]]
            position = read[1]
            if not self._parallel:
                return events
        return events if cut else events + self._between(text[position:])

    def _call(self, text: str, head: re.Match[str], cut: bool) -> tuple[ToolCall, int] | None:
        """A whole call and its end, or None."""
        syntax = self._format.calls
        assert syntax is not None
        try:
            name, arguments, end = syntax.read(text, head, self._functions)
            json.dumps([name, arguments], allow_nan=False, ensure_ascii=False).encode()
        except (ValueError, RecursionError):
            return None
        rest = text[end:].lstrip()
        if syntax.closer and rest.startswith(syntax.closer):
            end, arguments = len(text) - len(rest) + len(syntax.closer), {} if arguments is None else arguments
        elif cut or (syntax.closer and rest):
            return None
        return (ToolCall(name, arguments), end) if isinstance(name, str) and isinstance(arguments, dict) else None

    def _between(self, text: str) -> list[Event]:
        for code, marker in self._as_markers.items():
            text = text.replace(marker, self._as_text[code])
        return [TextDelta(text)] if text.strip() else []
