"""LLM: the engine's door, with nano-vllm's names."""

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tqdm.auto import tqdm

from sparse_kv.core.memory import reported
from sparse_kv.engine import ranks
from sparse_kv.engine.blocks import Blocks
from sparse_kv.engine.config import Config
from sparse_kv.engine.model import check_supported
from sparse_kv.engine.request import Request
from sparse_kv.engine.sampling import SamplingParams
from sparse_kv.engine.scheduler import Scheduler
from sparse_kv.engine.selection import options_of
from sparse_kv.engine.short_conv import SNAPSHOT_TOKENS
from sparse_kv.engine.text import Text

Prompt = str | Sequence[int]


class LLM:
    """Generates for many prompts at once. The keywords are the fields of `Config`. Use it from one thread at a time."""

    @reported
    def __init__(self, model: str, **config_fields: Any) -> None:
        self.config = config = Config(model, **config_fields)
        check_supported(config)
        options_of(config, torch.float32)  # to refuse bad settings before the weights are read
        self._text = Text(config)
        self.tokenizer = self._text.tokenizer
        self._ranks = ranks.start(config)
        self._close = weakref.finalize(self, self._ranks.close)
        room, hybrid = self._ranks.runner.room, self._ranks.runner.model.convolutions.count
        config.eos = next(iter(self._text.ends), -1)
        config.num_kvcache_blocks = config.num_cpu_kvcache_blocks = room.host_blocks
        config.num_gpu_blocks = config.num_gpu_kvcache_blocks = room.device_blocks
        blocks = Blocks(room.host_blocks, config.kvcache_block_size, SNAPSHOT_TOKENS if hybrid else 1)
        self._scheduler = Scheduler(blocks, room.sequences, config.max_num_batched_tokens)
        self._numbers = itertools.count()
        self._unreported: list[tuple[int, list[int]]] = []

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *_: Any) -> None:
        self.exit()

    @property
    def model(self) -> torch.nn.Module:
        """For registering hooks. Under tensor parallelism it is this rank's share."""
        self._check_open()
        return self._ranks.runner.model.module

    def generate(
        self,
        prompts: Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
    ) -> list[dict[str, Any]]:
        """A {"text", "token_ids"} for each prompt. If any is refused, none is run."""
        self._check_open()
        prompts = [prompts] if isinstance(prompts, str) else prompts
        if not isinstance(prompts, list | tuple):
            raise TypeError(
                f"prompts is a {type(prompts).__name__}, and needs a list of strings or of lists of token ids"
            )
        each: Any = sampling_params if isinstance(sampling_params, list | tuple) else [sampling_params] * len(prompts)
        if len(each) != len(prompts):
            raise ValueError(
                f"sampling_params has {len(each)} entries, and needs one for each of {len(prompts)} prompts"
            )
        requests = [self._request(prompt, params) for prompt, params in zip(prompts, each, strict=True)]
        ours = {request.id for request in requests}
        left = set(ours)
        try:
            self._scheduler.waiting.update((request.id, request) for request in requests)
            with tqdm(total=len(requests), desc="Generating", disable=not use_tqdm) as bar:
                while left:
                    self._advance()
                    done = {number for number in left if not self._scheduler.has(number)}
                    left -= done
                    bar.update(len(done))
        finally:
            for number in left:
                self._scheduler.remove(number)
            self._unreported = [output for output in self._unreported if output[0] not in ours]
        return [{"text": self._text.of(request), "token_ids": request.completion} for request in requests]

    def add_request(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        on_token: Callable[[int], Any] | None = None,
    ) -> int:
        """Returns the request's id. `on_token` is called with each token id, at the end of the step that made it."""
        self._check_open()
        if on_token is not None and not callable(on_token):
            raise TypeError(f"on_token is {on_token!r}, and needs a function")
        request = self._request(prompt, sampling_params)
        request.on_token = on_token
        self._scheduler.waiting[request.id] = request
        return request.id

    def step(self) -> tuple[list[tuple[int, list[int]]], int]:
        """One forward pass. Returns the id and the new token ids of each request that finished, and a count.

        That is the prompt tokens that were read or, if there were none, minus the tokens that were decoded.
        """
        count = self._advance()
        finished, self._unreported = self._unreported, []
        return finished, count

    def abort(self, request_id: int) -> None:
        """Drops a request, if it has not finished."""
        if isinstance(request_id, bool) or not isinstance(request_id, int):
            raise TypeError(f"request_id is {request_id!r}, and needs what add_request returned")
        self._scheduler.remove(request_id)

    def is_finished(self) -> bool:
        """Whether `step` has nothing left to do or to return."""
        return not (self._scheduler.waiting or self._scheduler.running or self._unreported)

    def exit(self) -> None:
        """Frees the model and the cache, and ends the other ranks."""
        self._close()

    def _check_open(self) -> None:
        if not self._close.alive:
            raise RuntimeError("this LLM has exited; make a new one")

    def _request(self, prompt: Prompt, params: SamplingParams | None) -> Request:
        if not isinstance(params, SamplingParams | None):
            raise TypeError(f"sampling_params is a {type(params).__name__}, and needs a SamplingParams")
        params = dataclasses.replace(params or SamplingParams())  # checked again, and safe from later changes
        if params.stops:
            self._text.require_tokenizer("stop is given")
        tokens, config, blocks = self._text.encode(prompt), self.config, self._scheduler.blocks
        asked = f"the prompt has {len(tokens)} tokens and max_tokens is {params.max_tokens}"
        if len(tokens) + params.max_tokens > config.max_model_len:
            raise ValueError(f"{asked}, and together they need to fit in max_model_len ({config.max_model_len})")
        request = Request(next(self._numbers), tokens, params)
        if (needed := blocks.needed(request.most_stored)) > blocks.count:
            raise ValueError(
                f"{asked}, which needs {needed} blocks of {blocks.size}, and num_kvcache_blocks is {blocks.count}; "
                "more fit with enable_cpu_offload=True and a smaller kv_type"
            )
        return request

    @reported
    def _advance(self) -> int:
        self._check_open()
        chunks = self._scheduler.schedule()
        self._edit()
        if not chunks:
            return 0
        tokens, calls = self._ranks.run(chunks), []
        for chunk in chunks:
            request = self._scheduler.running[chunk.request_id]
            request.stored = chunk.end
            if request.id not in tokens:
                continue
            request.append(tokens[request.id])
            if request.on_token:
                calls.append((request.on_token, tokens[request.id]))
            if self._text.finished(request):
                self._scheduler.remove(request.id)
                self._unreported.append((request.id, request.completion))
        self._edit()
        for on_token, token in calls:
            on_token(token)
        return sum(len(chunk.token_ids) for chunk in chunks if not chunk.is_decode) or -len(chunks)

    def _edit(self) -> None:
        edits = self._scheduler.blocks.edits
        while edits:
            self._ranks.edit(edits[0])
            edits.popleft()
