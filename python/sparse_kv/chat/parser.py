"""Turns a request's outputs into events."""

import itertools
import json
import re
from collections import deque
from collections.abc import Callable
from typing import Any

from transformers.utils import chat_parsing

from sparse_kv.chat.events import Event, Finish, ReasoningDelta, TextDelta, ToolCall
from sparse_kv.chat.formats import Format
from sparse_kv.chat.readers import Functions
from sparse_kv.chat.tokens import Encoder
from sparse_kv.engine.outputs import RequestOutput

RAW = {"content_args": {"strip": False}, "repeats": True}
MAX_DRAFTS = 16  # of calls, that are passed over in reasoning that never ends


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
        self._read: list[str] = []
        self._in_reasoning = in_reasoning
        calls = format.calls if functions else None
        self._opens = calls and self._substitute("|".join(filter(None, (calls.opens, calls.unmarked))))
        # Calls with no end of the reasoning after them, which are held back until that end comes or cannot.
        closer = format.reasoning and self._stand_ins.get(format.reasoning[1])
        self._unclosed = self._opens and closer and rf"(?:{self._opens})[^{closer}]*\Z"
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
        self._read.append(text)
        regions = self._regions.feed(text)
        if regions:
            self._in_reasoning = regions[-1]["field"] == "reasoning" and regions[-1]["type"] != "region_close"
        events = self._deltas(regions)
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
            opener = self._substitute(rf"{start}{format.reasoning[0]}\n*")
            closer = self._substitute(rf"\n{{0,4}}{format.reasoning[1]}\n*")
            closer = f"{closer}|{self._unclosed}" if self._unclosed else closer
            fields["reasoning"] = RAW | {"open_pattern": opener, "close_pattern": closer}
        if self._opens:
            opener = f"(?P<opener>{self._opens})"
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
        if self._in_reasoning and self._unclosed and (held := re.search(self._unclosed, self._after_reasoning())):
            events += self._calls_in_reasoning(held[0], cut)
        for opener, rest in message.get("calls", ()):
            events += self._calls(opener + rest, cut)
        if not self._parallel:
            first = next((i for i, event in enumerate(events) if isinstance(event, ToolCall)), len(events))
            del events[first + 1 :]
        called = reason == "stop" and any(isinstance(event, ToolCall) for event in events)
        return [*events, Finish("tool_calls" if called else reason)]

    def _after_reasoning(self) -> str:
        """The answer from the last end of reasoning on, or nothing if that is the end of the open reasoning."""
        assert self._format.reasoning is not None
        opener, closer = (self._substitute(x, escape=False) for x in self._format.reasoning)
        _, closed, rest = "".join(self._read).rpartition(closer)
        return rest if not closed or opener in rest else ""

    def _calls_in_reasoning(self, text: str, cut: bool) -> list[Event]:
        """The calls that end reasoning which was never closed. Any that the model went on from were only drafts."""
        starts = () if cut else re.finditer(self._opens or "", text)
        for start in itertools.islice(starts, MAX_DRAFTS):
            calls = self._calls(text[start.start() :], cut)
            if all(isinstance(event, ToolCall) for event in calls):
                thought = text[: start.start()].translate(self._as_text)
                return [ReasoningDelta(thought), *calls] if thought else calls
        return [ReasoningDelta(text.translate(self._as_text))]

    def _calls(self, text: str, cut: bool) -> list[Event]:
        """The calls in `text`, and the text between them. From a malformed call on, all is text, or dropped if cut.

        What has no marker and is no call is ordinary text, so calls may follow it.
        """
        syntax = self._format.calls
        assert syntax is not None
        text, heads = text.translate(self._as_markers), re.compile(syntax.head)
        position = searched = 0
        events: list[Event] = []
        while searched <= len(text) and (head := heads.search(text, searched)):
            searched, has_marker = max(head.end(), head.start() + 1), head[0].startswith(self._format.markers)
            if syntax.brackets[0] and not has_marker and head.start() > position:  # the list of calls is over
                continue
            marked = has_marker or not syntax.unmarked
            if (read := self._call(text, head, cut)) and (marked or read[0].name in self._functions):
                events += [*self._between(text[position : head.start()]), read[0]]
                position = searched = read[1]
            elif marked or not syntax.closer:
                break
        return events if cut else events + self._between(text[position:])

    def _call(self, text: str, head: re.Match[str], cut: bool) -> tuple[ToolCall, int] | None:
        """A whole call and its end, or None. Its closer may be missing before another call or the answer's end."""
        syntax = self._format.calls
        assert syntax is not None
        try:
            name, arguments, end = syntax.read(text, head, self._functions)
            json.dumps([name, arguments], allow_nan=False, ensure_ascii=False).encode()
        except (ValueError, RecursionError):
            return None
        if closer := syntax.closer and re.compile(rf"\s*(?:{syntax.closer})").match(text, end):
            end, arguments = closer.end(), {} if arguments is None else arguments
        elif cut or (syntax.closer and not re.compile(rf"\s*(?:\Z|{syntax.head})").match(text, end)):
            return None
        return (ToolCall(name, arguments), end) if isinstance(name, str) and isinstance(arguments, dict) else None

    def _between(self, text: str) -> list[Event]:
        for code, marker in self._as_markers.items():
            text = text.replace(marker, self._as_text[code])
        return [TextDelta(text)] if text.strip() else []
