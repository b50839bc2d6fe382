"""LLM and `load`: the engine's front end for programs."""

import contextlib
import dataclasses
import functools
import os
import weakref
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from tqdm.auto import tqdm

from sparse_kv.adapters.config import SHARED, Config
from sparse_kv.adapters.eviction import eviction_class
from sparse_kv.adapters.worker import OffloadWorker
from sparse_kv.chat.events import Event, ReasoningDelta, TextDelta, as_message
from sparse_kv.chat.request import ChatRequest
from sparse_kv.core import checks
from sparse_kv.engine.engine import Engine
from sparse_kv.engine.model import Model
from sparse_kv.engine.options import FLAGS, EngineOptions
from sparse_kv.engine.outputs import RequestOutput
from sparse_kv.engine.request import Request
from sparse_kv.engine.sampling import SamplingParams
from sparse_kv.engine.step_loop import StepLoop
from sparse_kv.engine.tokenizer import require_tokenizer

if TYPE_CHECKING:
    from sparse_kv.chat.parser import AnswerParser
    from sparse_kv.chat.processor import ChatProcessor
    from sparse_kv.documents.loaded import LoadedIndex

Prompt = str | Sequence[int]


@dataclass
class _Listener:
    """Who is told of a request that `add_request` started, and its tokens so far."""

    on_token: Callable[[int], Any] | None
    on_output: Callable[[RequestOutput], Any] | None
    token_ids: list[int] = field(default_factory=list)


def load(model: str | os.PathLike[str], **options: Any) -> "LLM":
    """Loads a model as the commands do: sparse, in Q8_0, with its whole context. The options are their flags."""
    if unknown := options.keys() - EngineOptions.__dataclass_fields__:
        raise TypeError(f"{min(unknown)} is no option of load, which takes {', '.join(FLAGS)}")
    llm = LLM.__new__(LLM)
    llm._start(Engine(Model(model, **options)))
    return llm


class LLM:
    """Generates for many prompts at once. Use it from one thread at a time.

    The keywords are the fields of `Config`, with nano-vllm's defaults. `load` makes one with the commands' defaults.
    """

    def __init__(self, model: str, **config_fields: Any) -> None:
        self.config = config = Config(model, **config_fields)
        make_worker = functools.partial(OffloadWorker, eviction_class(config.offload_policy))
        self._start(Engine(Model(config.model, config.hf_config, **config._options()), make_worker))
        config._fill(self._engine)

    def _start(self, engine: Engine) -> None:
        self._engine, self._loop, self.tokenizer = engine, StepLoop(engine), engine.tokenizer
        self._close = weakref.finalize(self, engine.close)
        self._finished: list[tuple[int, list[int]]] = []  # that `step` has yet to return
        self._errors: deque[Exception] = deque()  # and to raise
        self._indexes: dict[str, LoadedIndex] = {}  # by absolute path

    @functools.cached_property
    def config(self) -> Config:
        """The settings, with the values that were computed."""
        model, own = self._engine.model, self._engine.model.options
        shared: dict[str, Any] = {name: getattr(own, name) for name in SHARED}
        shared |= {"dtype": own.dtype, "quantization": own.quantize, "device": model.device, "num_threads": own.threads}
        shared |= {"sparse_policy": "SKETCH", "budget": None if own.budget == "dense" else own.budget}
        config = Config(model.name, hf_config=model.config, **shared)
        config._fill(self._engine)
        return config

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *_: Any) -> None:
        self.exit()

    @property
    def model(self) -> torch.nn.Module:
        """The transformers model, for registering hooks. Under tensor parallelism it is this rank's share."""
        return self._engine.info.weights

    def generate(
        self,
        prompts: Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
    ) -> list[dict[str, Any]]:
        """Returns a {"text", "token_ids"} for each prompt, with "logprobs" if asked. If any is refused, none is run."""
        self._engine.check_open()
        prompts = [prompts] if isinstance(prompts, str) else prompts
        if not isinstance(prompts, list | tuple):
            raise TypeError(
                f"prompts is a {type(prompts).__name__}, and needs a list of strings or of lists of token ids"
            )
        each = _for_each(sampling_params, len(prompts))
        requests = [self._new_request(prompt, params) for prompt, params in zip(prompts, each, strict=True)]
        return [_joined(outputs) for outputs in self._run(requests, use_tqdm)]

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        index: str | os.PathLike[str] | None = None,
        use_tqdm: bool = True,
    ) -> list[dict[str, Any]]:
        """Answers one conversation, or each of a list, through the chat template. docs/chat.md has the shapes.

        An output is as `generate`'s, with "reasoning", "tool_calls", "finish_reason" and "cached_tokens" too. With
        `index`, a file from `sparse-kv index`, each conversation starts from that file's document.
        """
        self._engine.check_open()
        conversations, chat = messages if _are_several(messages) else [messages], self._chat_on(index)
        options = tools, tool_choice, parallel_tool_calls
        prepared = [
            self._new_chat(chat, ChatRequest(each, *options, template_kwargs=chat_template_kwargs or {}), params)
            for each, params in zip(conversations, _for_each(sampling_params, len(conversations)), strict=True)
        ]
        finished = self._run([request for request, _ in prepared], use_tqdm)
        return [
            _chat_result(outputs, [event for output in outputs for event in parser.feed(output)])
            for outputs, (_, parser) in zip(finished, prepared, strict=True)
        ]

    def stream_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        sampling_params: SamplingParams | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        index: str | os.PathLike[str] | None = None,
    ) -> Generator[dict[str, Any], None, None]:
        """Answers one conversation as `chat` does, and yields events as they come. Leaving early aborts the request.

        An event's "type" is "reasoning" or "text", with the new "text"; "tool_call", with the "tool_call"; or, last,
        "finish", with all of `chat`'s output. Bad arguments raise here, before the first event is asked for.
        """
        self._engine.check_open()
        if _are_several(messages):
            raise ValueError("messages has several conversations, and stream_chat needs one; chat takes a list")
        options = tools, tool_choice, parallel_tool_calls
        request = ChatRequest(messages, *options, template_kwargs=chat_template_kwargs or {})
        return self._stream(*self._new_chat(self._chat_on(index), request, sampling_params))

    def add_request(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        on_token: Callable[[int], Any] | None = None,
        on_output: Callable[[RequestOutput], Any] | None = None,
    ) -> int:
        """Queues a request, and returns its id.

        At the end of each step, `on_token` is called with the request's new token, and `on_output` with its output.
        """
        self._engine.check_open()
        for name, callback in (("on_token", on_token), ("on_output", on_output)):
            if callback is not None and not callable(callback):
                raise TypeError(f"{name} is {callback!r}, and needs a function")
        request = self._new_request(prompt, sampling_params)
        self._loop.add(request, functools.partial(LLM._deliver, weakref.proxy(self), _Listener(on_token, on_output)))
        return request.id

    def step(self) -> tuple[list[tuple[int, list[int]]], int]:
        """Runs one forward pass. Returns the id and the new token ids of each request that finished, and a count.

        That is the prompt tokens that were read or, if there were none, minus the tokens that were decoded. An error
        that one request caused has its `request_id`. That request is dropped, and the others lose nothing.
        """
        outputs = [] if self._errors else self._loop.step()
        count = sum(x.prefill_tokens for x in outputs) or -sum(len(x.token_ids) for x in outputs)
        if self._errors:
            raise self._errors.popleft()
        finished, self._finished = self._finished, []
        return finished, count

    def abort(self, request_id: int) -> None:
        """Drops a request, if it has not finished. What was read of its prompt stays as a prefix."""
        if isinstance(request_id, bool) or not isinstance(request_id, int):
            raise TypeError(f"request_id is {request_id!r}, and needs what add_request returned")
        self._loop.abort(request_id)

    def is_finished(self) -> bool:
        """Whether `step` has nothing left to do, to return or to raise."""
        return not (self._engine.has_work or self._finished or self._errors)

    def load_prefix(self, path: str | os.PathLike[str]) -> list[int]:
        """Keeps a saved cache that has its token ids as a prefix, and returns those."""
        return self._engine.load_prefix(path).tolist()

    def reset_prefix_cache(self) -> None:
        """Forgets every prefix in memory, apart from those of running requests."""
        self._engine.reset_prefix_cache()

    def exit(self) -> None:
        """Frees the model and the cache, and ends the other ranks. It waits for the disk tier's writes."""
        self._close()

    @functools.cached_property
    def _chat(self) -> "ChatProcessor":
        from sparse_kv.chat.processor import ChatProcessor  # with llguidance, which nothing else here needs

        require_tokenizer(self.tokenizer, "a chat or a json_schema is given")
        return ChatProcessor.of(self._engine)

    def _chat_on(self, index: str | os.PathLike[str] | None) -> "ChatProcessor":
        """The processor for chats on an index, whose file is loaded if it is new or has changed."""
        if index is None:
            return self._chat
        from sparse_kv.documents.loaded import LoadedIndex

        if (path := os.path.abspath(checks.path("index", index))) not in self._indexes:
            self._indexes[path] = LoadedIndex(self._engine, self._chat, path)
        elif self._indexes[path].changed:
            self._indexes[path].reload()
        return self._indexes[path].chat

    def _new_chat(
        self, chat: "ChatProcessor", request: ChatRequest, params: SamplingParams | None
    ) -> tuple[Request, "AnswerParser"]:
        params = chat.sampling_params() if params is None else params
        prompt = chat.prepare(dataclasses.replace(request, json_schema=getattr(params, "json_schema", None)))
        ids, ends, rule = prompt.token_ids, prompt.boundaries, prompt.constraint
        return self._engine.new_request(ids, params, boundaries=ends, constraint=rule, saved=chat.saved), prompt.parser

    def _stream(self, request: Request, parser: "AnswerParser") -> Generator[dict[str, Any], None, None]:
        outputs, events = list[RequestOutput](), list[Event]()
        with contextlib.closing(self._loop.run(request)) as arriving:
            for output in arriving:
                outputs.append(output)
                for event in parser.feed(output):
                    events.append(event)
                    if isinstance(event, TextDelta | ReasoningDelta):
                        yield {"type": "text" if isinstance(event, TextDelta) else "reasoning", "text": event.text}
        result = _chat_result(outputs, events)
        yield from ({"type": "tool_call", "tool_call": call} for call in result["tool_calls"])
        yield {"type": "finish", **result}

    def _new_request(self, prompt: Prompt, params: SamplingParams | None) -> Request:
        schema = getattr(params, "json_schema", None)
        constraint = None if schema is None else self._chat.json_constraint(schema)
        return self._engine.new_request(prompt, params, constraint=constraint)

    def _run(self, requests: list[Request], use_tqdm: bool) -> list[list[RequestOutput]]:
        """Runs requests to their ends, and returns each one's outputs. If one fails, the others are dropped."""
        outputs: dict[int, list[RequestOutput]] = {request.id: [] for request in requests}
        bar = tqdm(total=len(requests), desc="Generating", disable=not use_tqdm)
        with bar, contextlib.closing(self._loop.run(*requests)) as arriving:
            for output in arriving:
                outputs[output.request_id].append(output)
                bar.update(output.finish_reason is not None)
        return list(outputs.values())

    def _deliver(self, listener: _Listener, output: RequestOutput) -> None:
        error = output.error
        listener.token_ids += output.token_ids
        try:
            for token in output.token_ids:
                if listener.on_token is not None:
                    listener.on_token(token)
            if listener.on_output is not None:
                listener.on_output(output)
        except Exception as raised:
            error = raised
        finally:
            if error is not None:
                error.request_id = output.request_id  # type: ignore[attr-defined]
                self._errors.append(error)
                self.abort(output.request_id)
            elif output.finish_reason:
                self._finished.append((output.request_id, listener.token_ids))


def _for_each(sampling_params: Any, count: int) -> list[Any]:
    each = sampling_params if isinstance(sampling_params, list | tuple) else [sampling_params] * count
    if len(each) != count:
        raise ValueError(f"sampling_params has {len(each)} entries, and needs one for each of {count} prompts")
    return list(each)


def _are_several(messages: Any) -> bool:
    return isinstance(messages, list | tuple) and bool(messages) and isinstance(messages[0], list | tuple)


def _chat_result(outputs: list[RequestOutput], events: list[Event]) -> dict[str, Any]:
    return _joined(outputs) | as_message(events) | {"cached_tokens": outputs[-1].cached_tokens}


def _joined(outputs: list[RequestOutput]) -> dict[str, Any]:
    """Joins a request's outputs into its result."""
    result: dict[str, Any] = {
        "text": "".join(output.text for output in outputs),
        "token_ids": [token for output in outputs for token in output.token_ids],
    }
    if outputs[-1].logprobs is not None:
        result["logprobs"] = [
            {**dict(each.top), each.token_id: each.logprob} for output in outputs for each in output.logprobs or ()
        ]
    return result
