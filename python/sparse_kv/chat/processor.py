"""From a chat request to what the engine runs."""

import copy
import itertools
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparse_kv.chat.budget import ReasoningBudget
from sparse_kv.chat.constraint import GrammarConstraint, Vocabulary
from sparse_kv.chat.formats import FORMATS
from sparse_kv.chat.grammar import AnswerGrammar, json_rule
from sparse_kv.chat.messages import Message, joined, plain_messages, plain_tools
from sparse_kv.chat.parser import AnswerParser
from sparse_kv.chat.readers import Functions
from sparse_kv.chat.request import ChatRequest
from sparse_kv.chat.schemas import at
from sparse_kv.chat.template import DOCUMENT, REMEDY, Template, read_template
from sparse_kv.chat.tokens import Encoder
from sparse_kv.chat.validation import OBJECT, about_field, validated
from sparse_kv.engine.engine import Engine
from sparse_kv.engine.request import Constraint, SavedPrefix
from sparse_kv.engine.sampling import SamplingParams

logger = logging.getLogger("sparse_kv")

MODEL_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
VERBOSITY = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}


@dataclass(frozen=True)
class ChatPrompt:
    """One request, ready to run. Its outputs go to `parser`, decoded with their special tokens."""

    token_ids: np.ndarray  # int32
    boundaries: list[int]  # token positions where messages end
    constraint: Constraint | None
    parser: AnswerParser


class ChatProcessor:
    """Prepares one model's chat requests. Any number of threads may call it at once."""

    def __init__(
        self,
        tokenizer: Any,
        generation_config: Any,
        eos_token_ids: Sequence[int],
        vocab_size: int,
        *,
        cache_dir: str | os.PathLike[str] | None = None,
        max_tokens: int | None = None,  # the context's length: far longer prompts are refused before they are tokenized
        reasoning_budget: int | None = None,  # which no request can exceed
    ) -> None:
        self._limit, self._reasoning_budget = max_tokens, reasoning_budget
        self._decode, self._vocab_size = tokenizer.decode, vocab_size
        self.document = np.empty(0, np.int32)  # the tokens of an index, which every prompt continues
        self.saved: SavedPrefix | None = None  # that index's file
        self._encoder = Encoder(tokenizer)
        self._template = Template(tokenizer, self._encoder, cache_dir) if tokenizer.chat_template else None
        self._vocabulary = Vocabulary(tokenizer, eos_token_ids, vocab_size)
        self._defaults = {name: getattr(generation_config, name, None) for name in MODEL_DEFAULTS}
        if not getattr(generation_config, "do_sample", False):
            self._defaults["temperature"] = 0.0
        bos = tokenizer.bos_token_id
        self._bos = [bos] if tokenizer.encode("a")[:1] == [bos] else []
        # A tokenizer like Llama 2's opens a text with a space, which is no part of the text.
        self._lead = "" if " " in tokenizer.decode(tokenizer.encode("a a", add_special_tokens=False)[1:]) else " "

    @classmethod
    def of(cls, engine: Engine) -> "ChatProcessor":
        """The processor for an engine's model."""
        tokenizer, own = engine.tokenizer, engine.model.options
        if own.chat_template is not None:
            tokenizer = copy.copy(tokenizer)
            tokenizer.chat_template = read_template(own.chat_template)
        model = tokenizer, engine.model.generation_config, engine.eos_token_ids, engine.vocab_size
        budget = None if own.reasoning_budget < 0 else own.reasoning_budget
        return cls(*model, cache_dir=own.cache_dir, max_tokens=engine.plan.max_model_len, reasoning_budget=budget)

    def about(self, document: np.ndarray, path: str) -> "ChatProcessor":
        """The processor for chats on an index's tokens, which end inside the first user message."""
        other = copy.copy(self)
        other.document, other.saved = document, SavedPrefix(path, len(document))
        return other

    def warm_up(self) -> None:
        """Does the work that the first request with a schema would wait for, and logs what the model can do."""
        if self._template is None:
            logger.warning("The model has no chat template, so it can only complete text.")
        else:
            logger.info("Tool call format: %s.", self._template.format.name)
        try:
            self.json_constraint({})
        except ValueError as error:
            logger.warning("JSON schemas and tool choices will be refused: %s", error)

    def prepare(self, request: ChatRequest) -> ChatPrompt:
        """Checks a request, and returns its tokens, its constraint and its parser."""
        template, tools = self._checked_template(), plain_tools(request.tools)
        functions, forced = _choose(request.tool_choice, tools)
        text, prefill = self._render(request, tools)
        in_reasoning, may_reason = template.reasoning_after(text, prefill)
        ids, end = self._tokens(text), template.message_end
        constraint: Constraint | None = self._constraint(request, functions, forced, in_reasoning, may_reason)
        if (
            (budget := self._budget(request)) is not None
            and template.format.reasoning
            and (in_reasoning or not prefill)
        ):
            model = template.format, self._encoder, self._decode, self._vocab_size
            constraint = ReasoningBudget(budget, *model, in_reasoning=in_reasoning, inner=constraint)
        parallel, lead = request.parallel_tool_calls, (template.format.lead or self._lead) if prefill is None else ""
        parser = AnswerParser(
            template.format, self._encoder, functions, parallel=parallel, in_reasoning=in_reasoning, lead=lead
        )
        boundaries = np.flatnonzero(ids == end[0]) + len(end) if end else ids[:0]
        return ChatPrompt(ids, boundaries[boundaries < len(ids)].tolist(), constraint, parser)

    def count_tokens(self, request: ChatRequest) -> int:
        return len(self._tokens(self._render(request, plain_tools(request.tools))[0]))

    def encode(self, text: str) -> np.ndarray:
        """The tokens of a raw prompt, in which markers count. It begins with one BOS if the tokenizer adds one."""
        ids = self._encoder.encode(text, self._limit)
        return ids if not self._bos or ids[:1].tolist() == self._bos else np.insert(ids, 0, self._bos)

    def sampling_params(self, **fields: Any) -> SamplingParams:
        """Fields that are missing or None take the generation config's value, and `max_tokens` has no limit."""
        given = {name: value for name, value in (*self._defaults.items(), *fields.items()) if value is not None}
        return SamplingParams(max_tokens=given.pop("max_tokens", None), **given)

    def token_bytes(self, token_id: int) -> bytes:
        return self._vocabulary.tokenizer.decode_bytes([token_id])

    def json_constraint(self, schema: Mapping[str, Any]) -> GrammarConstraint:
        """A constraint for a raw prompt: JSON from the first token on."""
        return self._vocabulary.constraint(f"start: {json_rule(validated('json_schema', schema, OBJECT))}")

    def _tokens(self, text: str) -> np.ndarray:
        return np.concatenate([self.document, self._encoder.encode(text, self._limit)])

    def _budget(self, request: ChatRequest) -> int | None:
        return min((x for x in (request.reasoning_budget, self._reasoning_budget) if x is not None), default=None)

    def _checked_template(self) -> Template:
        if self._template is None:
            remedy = "give it plain text to complete, give one with --chat-template, or use an instruct model"
            raise ValueError(f"the model has no chat template; {remedy}")
        return self._template

    def _render(self, request: ChatRequest, functions: Functions) -> tuple[str, str | None]:
        """The prompt's text, and the start of the answer if the request gives one."""
        template, messages = self._checked_template(), plain_messages(request.messages)
        if functions and template.format.calls is None:
            known = ", ".join(dict.fromkeys(format.name for format in FORMATS))
            cause = f"the template's tool call format is unknown (known are {known})"
            raise about_field("tools", ValueError(f"tools cannot be used: {cause}; {REMEDY}"))
        prefill = messages[-1]["content"] if request.continue_final_message else None
        if prefill is not None and (messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]):
            raise ValueError("the message to continue needs to be an assistant's, without tool calls")
        thinking = False if self._budget(request) == 0 else request.thinking
        if wish := VERBOSITY.get(request.verbosity or ""):
            system = messages[:1] if messages[0]["role"] == "system" else []
            messages[: len(system)] = [joined("system", [*system, {"content": wish}])]
        if len(self.document):
            messages = messages if functions else _after_document(messages)
            thinking = False if thinking is None and request.reasoning_effort is None else thinking  # as it was read
        options = template.thinking_options(thinking, request.reasoning_effort)
        options |= validated("template_kwargs", request.template_kwargs, OBJECT)
        try:
            text = template.render(messages, functions, options, prefill is not None)
        except RecursionError:
            raise ValueError("the tools or the calls' arguments are nested too deeply") from None
        if len(self.document):  # templates list tools at the start, so with tools a whole prompt follows the document
            text = template.after_document(text) if functions else text.partition(DOCUMENT)[2]
        return text, prefill

    def _constraint(
        self, request: ChatRequest, functions: Functions, forced: bool, in_reasoning: bool, may_reason: bool
    ) -> GrammarConstraint | None:
        """None if the model may write what it likes. `functions` are those that it may call."""
        schema, parallel, begun = request.json_schema, request.parallel_tool_calls, request.continue_final_message
        strict = any(function.get("strict") for function in functions.values())
        limited = len(functions) < len(request.tools or ())
        if schema is None and not (request.tools and (forced or strict or limited or not parallel)):
            return None
        if begun and (forced or schema is not None):
            raise ValueError("an assistant's message cannot be continued under a JSON schema or a forced tool call")
        if schema is not None:
            self.json_constraint(schema)  # after free reasoning, a schema that nothing satisfies would show late
        grammar = AnswerGrammar(self._checked_template().format, self._encoder.markers)
        options = [] if forced else [grammar.answer(schema, begun=begun)]
        if functions:
            several = parallel and at(request.tool_choice, "function") is None
            after_text = not forced and schema is None
            options.append(grammar.calls(functions, forced=forced, parallel=several, after_text=after_text))
        reasoning = grammar.reasoning(opened=in_reasoning) if in_reasoning or may_reason else ""
        return self._vocabulary.constraint(grammar.lark(f"{reasoning} ({' | '.join(options)})"))


def _after_document(messages: list[Message]) -> list[Message]:
    """Opens a conversation with a user message that starts with DOCUMENT. A system message's text follows that."""
    opening = list(itertools.takewhile(lambda message: message["role"] in ("system", "user"), messages))
    return [joined("user", [{"content": DOCUMENT}, *opening]), *messages[len(opening) :]]


def _choose(choice: Any, functions: Functions) -> tuple[Functions, bool]:
    """The functions that `tool_choice` lets the model call, and whether it must call one."""
    if choice in ("auto", "none"):
        return functions if choice == "auto" else {}, False
    if choice == "required":
        if not functions:
            raise ValueError("tool_choice is 'required', and needs tools")
        return functions, True
    allowed = at(choice, "allowed_tools") or {"mode": "required", "tools": [choice]}
    mode, tools = at(allowed, "mode"), at(allowed, "tools")
    names: list[Any] = [at(tool, "function", "name") for tool in tools] if isinstance(tools, list | tuple) else [None]
    if mode not in ("auto", "required") or not all(isinstance(name, str) for name in names):
        one = "{'type': 'function', 'function': {'name': …}}"
        raise ValueError(f"tool_choice needs 'none', 'auto', 'required', {one}, or allowed_tools with a mode and tools")
    if unknown := [name for name in names if name not in functions]:
        raise ValueError(f"tool_choice names {unknown[0][:130]!r}, which is not among the tools")
    return _choose(mode, {name: functions[name] for name in names})
