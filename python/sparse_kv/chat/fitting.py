"""Rewrites the messages and tools that a chat template would drop, move or refuse, into kinds that it keeps."""

import functools
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any

from sparse_kv.chat.formats import CallSyntax
from sparse_kv.chat.messages import Message, joined, no_result, steps
from sparse_kv.chat.renderer import PROBE_FUNCTION, THOUGHT, Renderer
from sparse_kv.chat.schemas import at, rewritten

REASONING = ("reasoning_content", "thinking")


class Fitter:
    """Finds out by probes what one template cannot hold, and rewrites that and nothing else."""

    def __init__(self, renderer: Renderer, syntax: CallSyntax | None, markers: Mapping[str, int]) -> None:
        self._renderer, self._syntax = renderer, syntax
        holds, with_tools = renderer.holds, functools.partial(renderer.holds, tools=True)
        call = renderer.probe("user call tool", tools=True)
        self._calls, self._results = "probe1x" in call, "probe2x" in call
        self._system = holds("system user") and holds("system user assistant user")
        self._later_system = holds("user assistant system user assistant user")
        self._repeats = holds("user user assistant assistant user")
        self._parallel = with_tools("user call+call tool tool")
        self._long_ids = with_tools("user call tool", call_id="call_of_24_letters_")
        self._text_with_calls = with_tools("user think+assistant+call tool assistant user")
        self._unanswered = with_tools("user call") and with_tools("user call user")
        self._stray_results = with_tools("user tool assistant tool")
        self._user_after_results = with_tools("user call tool user")
        # The opener is found by its text, which only a marker keeps out of users' text.
        self._preambles = bool(syntax and syntax.preamble and syntax.preamble[0].startswith(tuple(markers)))

        def thoughts(reminder: str) -> int:
            return renderer.probe(f"user think+call tool {reminder} call tool", tools=True).count(THOUGHT)

        between = "user call+call tool system tool" if self._parallel else "user call tool system"
        self._reminders = self._later_system and with_tools(between) and thoughts("system") >= thoughts("")
        self._bare_tools = bool(renderer.probe("user", tools=True, function={"name": "f"}))

    def tools(self, functions: list[Mapping[str, Any]], *, mend: bool) -> list[dict[str, Any]]:
        """Lists functions as templates take them. With `mend`, each gets the closest schema that this one can write."""
        defaults = {} if self._bare_tools else PROBE_FUNCTION | {"description": ""}
        listed = [{**defaults, **function} for function in functions]
        return [{"type": "function", "function": self._mended(x) if mend else x} for x in listed]

    def messages(self, messages: list[Message]) -> list[Message]:
        """Returns the conversation with as few changes as the probes call for."""
        if not self._calls:
            messages = [_calls_as_text(message, self._syntax) for message in messages]
        else:
            messages = [x for step in steps(self._with_text_first(messages)) for x in self._step(step)]
            messages = messages if self._long_ids else _with_short_ids(messages)
        fitted: list[Message] = []
        for message in messages:
            previous = fitted[-1] if fitted else {"role": None}
            if message["role"] == "system":
                kept = self._later_system if fitted else self._system
            else:
                follows_call = "tool_calls" in previous or previous["role"] == "tool" or not self._calls
                kept = message["role"] != "tool" or (self._results and (follows_call or self._stray_results))
            message = message if kept else {"role": "user", "content": message["content"]}
            if self._calls and not self._user_after_results and (previous["role"], message["role"]) == ("tool", "user"):
                fitted.append({"role": "assistant", "content": ""})
            fitted.append(message)
        return fitted if self._repeats else _taking_turns(fitted)

    def as_dialogue(self, messages: list[Message], prefill: bool) -> list[Message]:
        """Returns the conversation as plain texts of the user and the assistant in turns: the last resort."""
        texts = [_calls_as_text(message, self._syntax) for message in messages]
        dialogue = [x if x["role"] == "assistant" else {"role": "user", "content": x["content"]} for x in texts]
        if dialogue[0]["role"] == "assistant" and any(message["role"] == "user" for message in dialogue):
            dialogue.insert(0, {"role": "user", "content": ""})
        if dialogue[-1]["role"] == "assistant" and not (prefill or self._renderer.holds("user assistant")):
            dialogue.append({"role": "user", "content": ""})
        return _taking_turns(dialogue)

    def _with_text_first(self, messages: list[Message]) -> list[Message]:
        """Puts the text beside calls before them: as their preamble, or else as a message of its own."""
        if self._text_with_calls:
            return messages
        fitted: list[Message] = []
        for message in messages:
            if "tool_calls" not in message:
                fitted.append(message)
            elif self._preambles:
                said = fitted and fitted[-1]["role"] == "assistant" and "tool_calls" not in fitted[-1]
                earlier = fitted.pop() if said else {"content": ""}  # some clients send the text on its own
                text = "\n\n".join(filter(None, (earlier["content"], message["content"])))
                fitted.append(earlier | message | {"content": ""} | ({"preamble": text} if text else {}))
            elif message["content"]:
                calls = {key: value for key, value in message.items() if key not in REASONING} | {"content": ""}
                fitted += [{key: value for key, value in message.items() if key != "tool_calls"}, calls]
            else:
                fitted.append(message)
        return fitted

    def _step(self, step: list[Message]) -> list[Message]:
        """Fits an assistant's calls and all that answers them."""
        if not (calls := step[0].get("tool_calls")):
            return step
        if not self._unanswered and not any(message["role"] == "tool" for message in step):
            step = [step[0], *map(no_result, calls), *step[1:]]
        if not self._reminders:  # as a user's message, a reminder would make templates drop the reasoning before it
            step = list(_reminders_in_results(step))
        return step if self._parallel else list(_one_call_each(step))

    def _mended(self, function: dict[str, Any]) -> dict[str, Any]:
        schema = function.get("parameters")
        for parameters in (schema, rewritten(schema, _default_as_text), _described(schema)):
            mended = function if parameters is schema else function | {"parameters": parameters}
            if self._renderer.probe("user", tools=True, function=mended):
                break
        return mended


def _calls_as_text(message: Message, syntax: CallSyntax | None) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [call["function"] for call in message["tool_calls"]]
    text = (syntax and syntax.write(calls)) or "\n".join(
        f"[Called {call['name']} with {json.dumps(call['arguments'], ensure_ascii=False)}]" for call in calls
    )
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, (message["content"], text)))}


def _reminders_in_results(step: list[Message]) -> Iterator[Message]:
    """Moves each system message that follows a result to the end of that result."""
    last = step[0]
    for message in step[1:]:
        if (last["role"], message["role"]) == ("tool", "system"):
            last = last | joined("tool", [last, message])
        else:
            yield last
            last = message
    yield last


def _one_call_each(step: list[Message]) -> Iterator[Message]:
    """Turns parallel calls and their results into a call, its result, the next call, and so on."""
    first, *others = step[0]["tool_calls"]
    waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in others]
    yield step[0] | {"tool_calls": [first]}
    results = [i for i, message in enumerate(step) if message["role"] == "tool"]
    before = dict(zip(results[1:], waiting, strict=False))
    if not results:
        yield from waiting
    for i, message in enumerate(step[1:], 1):
        yield from [before[i], message] if i in before else [message]
        if results[-1:] == [i]:
            yield from waiting[len(before) :]


def _with_short_ids(messages: list[Message]) -> list[Message]:
    """Numbers the calls with nine characters, as Mistral's templates insist. Results are in their calls' order."""
    numbers, fitted = itertools.count(), []
    for first, *rest in steps(messages):
        calls = [call | {"id": f"call{next(numbers):05}"} for call in first.get("tool_calls", ())]
        ids = itertools.chain((call["id"] for call in calls), itertools.repeat("nocall000"))
        step = [first | {"tool_calls": calls} if calls else first, *rest]
        fitted += [x | {"tool_call_id": next(ids)} if x["role"] == "tool" else x for x in step]
    return fitted


def _taking_turns(messages: list[Message]) -> list[Message]:
    fitted = []
    for role, group in itertools.groupby(messages, lambda x: None if "tool_calls" in x else x["role"]):
        run = list(group)
        fitted += [joined(role, run)] if role in ("user", "assistant") and len(run) > 1 else run
    return fitted


def _default_as_text(schema: dict[str, Any]) -> dict[str, Any]:
    """gpt-oss's template joins the default of an enum or a oneOf to a string."""
    if isinstance(schema.get("default", ""), str) or not schema.keys() & {"enum", "oneOf"}:
        return schema
    return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}


def _described(schema: Any) -> dict[str, Any]:
    """A schema that any template can write, since each property has its own schema as its description."""
    properties = given if isinstance(given := at(schema, "properties"), Mapping) else {}
    required = given if isinstance(given := at(schema, "required"), list) else []
    described = {key: {"description": json.dumps(value, ensure_ascii=False)} for key, value in properties.items()}
    return {"type": "object", "properties": described, "required": [key for key in described if key in required]}
