"""Renders conversations through a model's chat template, so that every message reaches the prompt."""

import dataclasses
import functools
import inspect
import itertools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from sparse_kv.chat.dates import DatePins
from sparse_kv.chat.fitting import Fitter
from sparse_kv.chat.formats import find_format
from sparse_kv.chat.messages import Message
from sparse_kv.chat.readers import Functions
from sparse_kv.chat.renderer import PROBE_FUNCTION, Renderer
from sparse_kv.chat.tokens import Encoder

DATE_CALL = re.compile(r"""strftime_now\(\s*((["'])(.*?)\2)\s*\)""")
DOCUMENT = "DOCUMENT-GOES-HERE"  # stands for a text whose tokens are known already
ACKNOWLEDGEMENT = "I have read it."  # the answer to a document that tools follow, which keeps the roles taking turns
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
REMEDY = "--chat-template gives the model another"


def read_template(path: str) -> str:
    """Reads a chat template from a file, and checks that it is Jinja."""
    try:
        source = Path(path).expanduser().read_text("utf-8-sig")
        render_jinja_template([], chat_template=source)
    except UnicodeDecodeError:
        raise ValueError(f"chat_template is {path}, and needs a file in UTF-8") from None
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"chat_template is {path}, and needs valid Jinja: line {error.lineno}: {error}") from None
    if "messages" not in source or "{{" not in source:
        raise ValueError(f"chat_template is {path}, and needs a Jinja template that writes `messages`")
    return source


class Template:
    """A chat template, whose every prompt is checked: each message is there, in order, and the model's turn is open."""

    def __init__(self, tokenizer: Any, encoder: Encoder, cache_dir: str | os.PathLike[str] | None) -> None:
        self._tokenizer, self._encoder = tokenizer, encoder
        source = str(tokenizer.chat_template)
        self._dates = DatePins(cache_dir) if DATE_CALL.search(source) else None
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages", "pinned_dates"}
        self._renderer = Renderer(tokenizer)
        probe = self._renderer.probe

        self.format = find_format(probe("user", tools=True) + probe("user call tool", tools=True))
        opener, closer = self.format.reasoning or ("", "")
        self.reasons = opener in source or not self.format.reasons_first  # whether the model may open reasoning
        self.ends_reasoning = closer in source or closer in encoder.markers  # whether it is known to close it
        if not self.reasons and opener not in encoder.markers:
            self.format = dataclasses.replace(self.format, reasoning=None)
        self._renderer.syntax = self.format.calls
        self._fitter = Fitter(self._renderer, self.format.calls, encoder.markers)
        efforts = [effort for effort in EFFORTS if probe("user", reasoning_effort=effort)]
        self._efforts = efforts if 0 < len(efforts) < len(EFFORTS) else ["low", "medium", "high"]

        user_end = probe("user").rpartition("probe0x")[2]
        self._start, self._acknowledgement = self._start_of_text(), self._acknowledging_turn(user_end)
        ending = encoder.encode(user_end).tolist()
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

    def reasoning_after(self, prompt: str, prefill: str | None = None) -> tuple[bool, bool]:
        """Whether a prompt ends inside reasoning, and whether the model may open some. `prefill` begins the answer."""
        if self.format.reasoning is None:
            return False, False
        opener, closer = self.format.reasoning
        if prefill is not None:
            return prefill.lstrip().startswith(opener) and closer not in prefill, False
        ending = prompt[-100:].rstrip()
        return ending.endswith(opener), self.reasons and not ending.endswith(closer)

    def render(self, messages: list[Message], functions: Functions, options: Mapping[str, Any], prefill: bool) -> str:
        """The prompt for `Encoder.encode`. With `prefill` it ends inside the last message."""
        if reserved := sorted(options.keys() & self._reserved - {"documents"}):
            raise ValueError(f"the template's options cannot set {', '.join(reserved)}")
        tools = self._fitter.tools(list(functions.values()), mend=False)
        source = self._tokenizer.get_chat_template(None, tools or None)
        options = self._encoder.escape(dict(options))
        if self._dates is not None:
            date, messages = self._dates.dated(messages, tools)
            options["pinned_dates"] = {call[3]: date.strftime(call[3]) for call in DATE_CALL.finditer(source)}
            source = DATE_CALL.sub(r"pinned_dates[\1]", source)
        options |= {"chat_template": source, "add_generation_prompt": not prefill}
        messages = [self._escaped(message) for message in messages]
        probe_tools = self._fitter.tools([PROBE_FUNCTION], mend=False) if tools else None
        for fit in (self._fitter.messages, functools.partial(self._fitter.as_dialogue, prefill=prefill)):
            fitted = fit(messages)
            try:
                if fault := self._renderer.fault(fitted, tools=probe_tools, **options):
                    continue
                text = self._with_tools(fitted, functions, continue_final_message=prefill, **options)
            except Exception as error:  # a template is a program, and can raise anything
                fault = "refuses this conversation: " + str(error).partition("\n")[0][:200]
                continue
            if not (missing := [name for name in functions if name not in text]):
                return text
            fault = f"leaves the tool {missing[0]!r} out of the prompt"
        raise ValueError(f"the model's chat template {fault}; {REMEDY}")

    def after_document(self, prompt: str) -> str:
        """Rewords a whole prompt, with its system turn, to follow a document that ends inside a user's message."""
        return self._acknowledgement + prompt.removeprefix(self._start)

    def _acknowledging_turn(self, user_end: str) -> str:
        """The end of a user's message, and then a whole turn in which the assistant says ACKNOWLEDGEMENT."""
        head, found, rest = self._renderer.probe("user assistant user").partition("probe0x")[2].partition("probe1x")
        end = self._renderer.probe("user assistant").partition("probe1x")[2]
        # gpt-oss ends a conversation's last message with another marker than the earlier ones.
        return head + ACKNOWLEDGEMENT + (end if rest.startswith(end) else user_end) if found else user_end

    def _start_of_text(self) -> str:
        """The markers that open a prompt and belong to no turn: the BOS token, or GLM's [gMASK]<sop>."""
        text, markers, start = self._renderer.probe("user assistant user"), tuple(self._encoder.markers), ""
        while marker := next((x for x in markers if text.startswith(x, len(start)) and text.count(x) == 1), ""):
            if marker != self._tokenizer.bos_token and not text.startswith(markers, len(start + marker)):
                break  # it heads a default system message
            start += marker
        return start

    def _with_tools(self, messages: list[Message], functions: Functions, **options: Any) -> str:
        """Renders messages with the tools as they are or, if the template fails on one, mended."""

        def render(mend: bool) -> str:
            tools = self._fitter.tools(list(functions.values()), mend=mend)
            return self._renderer.render(messages, tools=self._encoder.escape(tools) or None, **options)

        try:
            return render(mend=False)
        except Exception:
            if not functions:
                raise
        return render(mend=True)

    def _escaped(self, message: Message) -> Message:
        """Escapes every marker but those around the reasoning that an assistant's text begins with."""
        escaped, reasoning = self._encoder.escape(message), self.format.reasoning
        if message["role"] == "assistant" and reasoning and message["content"].lstrip().startswith(reasoning[0]):
            for marker in reasoning:
                escaped["content"] = escaped["content"].replace(self._encoder.escape(marker), marker, 1)
        return escaped
