"""The engine: requests go in, and each step gives outputs. LLM, the commands and the server all run on it."""

import dataclasses
import functools
import itertools
import logging
import os
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from sparse_kv.cache.io.identity import WeightsStamp
from sparse_kv.core import checks, interrupts
from sparse_kv.core.memory import GpuMemoryError, reported
from sparse_kv.engine import executors, tokenizer
from sparse_kv.engine.cache_options import options_of
from sparse_kv.engine.commands import Command, Reject, ScheduledChunk
from sparse_kv.engine.config import Config
from sparse_kv.engine.detokenizer import Detokenizer
from sparse_kv.engine.disk_tier import SEGMENT_TOKENS
from sparse_kv.engine.drafter import PromptLookup
from sparse_kv.engine.outputs import RequestOutput
from sparse_kv.engine.persistence import Persistence
from sparse_kv.engine.prefix_cache import PrefixCache
from sparse_kv.engine.request import Constraint, ContextLengthError, Request
from sparse_kv.engine.sampler import FAILED, Sample
from sparse_kv.engine.sampling import SamplingParams
from sparse_kv.engine.scheduler import Scheduler
from sparse_kv.models.spec import ModelSpec, refusal

logger = logging.getLogger("sparse_kv")

# What a request's own tokens can cause: values that the format cannot hold, or too little memory.
REQUEST_ERRORS = (ValueError, MemoryError)
# The fewest prompt tokens to which a shortage of GPU memory cuts a step.
MIN_STEP_TOKENS = 128


class Engine:
    """Schedules requests onto a model. Only `new_request` may be called from several threads."""

    @reported
    def __init__(self, config: Config, loaded_tokenizer: Any = None) -> None:
        _check_before_loading(config)
        self.config = config
        self.tokenizer = tokenizer.load_tokenizer(config.model) if loaded_tokenizer is None else loaded_tokenizer
        self.generation_config = tokenizer.load_generation_config(config)
        own_ends = tokenizer.eos_token_ids(self.tokenizer, self.generation_config)
        self.eos_token_ids = [config.eos] if config.eos >= 0 else own_ends
        self.executor = executors.start(config)
        worker, capacity = self.executor.worker, self.executor.worker.capacity
        self.vocab_size, self.capacity_tokens = worker.vocab_size, capacity.host_blocks * capacity.block_size
        config.eos, config.max_model_len = next(iter(self.eos_token_ids), -1), capacity.max_model_len
        config.num_kvcache_blocks = config.num_cpu_kvcache_blocks = capacity.host_blocks
        config.num_gpu_blocks = config.num_gpu_kvcache_blocks = capacity.device_blocks
        self.scheduler = Scheduler(PrefixCache(capacity), config.max_num_batched_tokens)
        self._apply = functools.partial(_apply, self.executor, self.scheduler.cache.commands)
        self._persistence = Persistence(config, worker, self.scheduler, self._apply)
        self._weights, self._check_weights = WeightsStamp(worker.model), False
        self._ids, self.outputs = itertools.count(), deque[RequestOutput]()
        self._out_of_memory = False  # the latest step was, for every request
        self._generated = 0  # tokens, by the latest step
        self.closed = False

    @property
    def model(self) -> Any:
        """This rank's share of the transformers model."""
        self.check_open()
        return self.executor.worker.model

    @property
    def num_waiting(self) -> int:
        return len(self.scheduler.waiting)

    @property
    def num_running(self) -> int:
        return len(self.scheduler.running)

    @property
    def num_decoding(self) -> int:
        return sum(request.is_decoding for request in list(self.scheduler.running.values()))

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.waiting or self.scheduler.running)

    def cache_bytes(self) -> int:
        """The host memory that the blocks take."""
        return self.executor.worker.cache.store.native.bytes()

    def disk_bytes(self) -> int:
        return self._persistence.disk.bytes if self._persistence.disk else 0

    def check_open(self) -> None:
        if self.closed:
            raise RuntimeError("this LLM has exited; make a new one")
        self.executor.check_alive()

    def new_request(
        self,
        prompt: Any,
        params: SamplingParams | None,
        *,
        reserve: bool = True,
        boundaries: Iterable[int] = (),
        constraint: Constraint | None = None,
        skip_special_tokens: bool = False,
        max_cached: int | None = None,
    ) -> Request:
        """Checks a prompt of text or token ids, and makes a request of it.

        Without `reserve`, `max_tokens` is only a cap, and blocks are taken as the answer grows. A hybrid model takes
        checkpoints at the last `boundaries`, or else where the prompt ends. `max_cached` limits the reused prefix.
        """
        if not isinstance(params, SamplingParams | None):
            raise TypeError(f"sampling_params is a {type(params).__name__}, and needs a SamplingParams")
        params = dataclasses.replace(params or SamplingParams())  # checked again, and safe from later changes
        if params.stops:
            tokenizer.require_tokenizer(self.tokenizer, "stop is given")
        tokens = tokenizer.encode(prompt, self.tokenizer, self.vocab_size)
        reserve = reserve and params.max_tokens is not None
        room = self._room(len(tokens), params.max_tokens if reserve else None)
        return Request(
            next(self._ids),
            tokens,
            params,
            min(room, params.max_tokens or room),
            reserve=reserve,
            boundaries=[*(sorted(boundaries)[-3:] or [len(tokens)]), len(tokens) - 1],
            max_cached=max_cached,
            constraint=constraint,
            detokenizer=self.tokenizer and Detokenizer(self.tokenizer, params.stops, skip_special_tokens, tokens),
            drafter=PromptLookup(tokens, most) if (most := self.executor.worker.capacity.draft_tokens) else None,
        )

    def new_document(self, token_ids: Sequence[int], boundaries: Iterable[int] = ()) -> Request:
        """Makes a request that only computes its prompt, and keeps it as a prefix with checkpoints at `boundaries`."""
        tokens = tokenizer.encode(token_ids, self.tokenizer, self.vocab_size)
        self._room(len(tokens), None)
        return Request(next(self._ids), tokens, SamplingParams(temperature=0), 0, boundaries=boundaries)

    def add(self, request: Request) -> None:
        self.check_open()
        with interrupts.deferred():
            self._check_weights = True
            self.scheduler.add(request)

    def abort(self, request_id: int) -> None:
        """Drops a request without another output. What has been computed for it stays as a prefix."""
        with interrupts.deferred():
            if (request := self.scheduler.running.get(request_id)) is not None and not self.closed:
                self._persistence.save(request)
            self.scheduler.remove(request_id)

    @reported
    def step(self, *, decode_only: bool = False) -> int:
        """Runs one forward pass, and appends to `outputs`. With `decode_only`, prompts wait.

        Returns the prompt tokens that were computed or, if there were none, minus the tokens that were decoded. It
        raises only what no one request caused, and can then be called again. Ctrl-C takes effect between layers.
        """
        self.check_open()
        with interrupts.deferred():
            self._admit()
            chunks, self._generated = self.scheduler.schedule(decode_only), 0
            drafts = len(chunks) <= self.executor.worker.max_drafting and all(chunk.is_decode for chunk in chunks)
            chunks = [ready for chunk in chunks if (ready := self._with_sampling(chunk, drafts))]
            self._apply()
            if chunks:
                chunks = self._run(chunks)
                self._apply()
        return sum(len(chunk.token_ids) for chunk in chunks if not chunk.is_decode) or -max(
            len(chunks), self._generated
        )

    @reported
    def load_prefix(self, path: Any, start_of: np.ndarray | None = None) -> np.ndarray:
        """Keeps a saved cache as a prefix, or as much of it as can begin the tokens `start_of`. Returns its tokens."""
        self.check_open()
        if self.config.tensor_parallel_size > 1:
            raise ValueError(f"tensor_parallel_size is {self.config.tensor_parallel_size}, and a saved cache needs 1")
        self._notice_new_weights()
        return self._persistence.load_prefix(checks.path("path", path), start_of)

    @reported
    def save_prefix(self, path: str, token_ids: Sequence[int], notes: Mapping[str, Any]) -> None:
        self._persistence.save_prefix(path, np.array(token_ids, np.int32), notes)

    def reset_prefix_cache(self) -> None:
        self.check_open()
        with interrupts.deferred():
            self.scheduler.cache.clear()
            self._apply()

    def close(self) -> None:
        """Aborts the requests, waits until the disk tier has what was computed, and frees the model and the cache."""
        if self.closed:
            return
        try:
            if self._persistence.disk is not None:
                self._persistence.disk.close()
                for request in list(self.scheduler.running.values()):
                    self._persistence.save(request)
                self._persistence.disk.flush()
        finally:
            self.closed = True
            del self._persistence
            self.executor.close()

    def _room(self, prompt_tokens: int, wanted: int | None) -> int:
        """Returns how many tokens can follow a prompt, and refuses it if the `wanted` ones, or any, cannot."""
        limit, capacity = self.scheduler.cache.capacity.max_model_len, self.scheduler.cache.capacity
        asked = f"the prompt has {prompt_tokens} tokens and max_tokens is {wanted or 'at least 1'}"
        if prompt_tokens + (wanted or 1) > limit:
            message = f"{asked}, and together they need to fit in max_model_len ({limit})"
            raise ContextLengthError(message, prompt_tokens, limit)
        if (needed := capacity.blocks_for(prompt_tokens + (wanted or 1) - 1)) > capacity.host_blocks:
            raise ContextLengthError(
                f"{asked}, which needs {needed} blocks of {capacity.block_size}, and num_kvcache_blocks is "
                f"{capacity.host_blocks}; more fit with enable_cpu_offload=True and a smaller kv_type",
                prompt_tokens,
                self.capacity_tokens,
            )
        return min(limit, self.capacity_tokens + 1) - prompt_tokens

    def _notice_new_weights(self) -> None:
        """Forgets the prefixes if the user has changed the model's weights since they were computed."""
        self._check_weights = False
        if not self._weights.matches(self.model):
            logger.warning("The model's weights have changed, so the cached prefixes are dropped.")
            self.scheduler.cache.clear(hide_running=True)
            self.executor.worker.reset_graphs()
            self._persistence.identify()
            self._weights = WeightsStamp(self.model)

    def _admit(self) -> None:
        if self._check_weights or self._weights.written():
            self._notice_new_weights()
        started = self.scheduler.admit()
        self._apply()
        for request in started:
            self._persistence.restore(request)
            if request.computed == len(request):  # a document that is cached whole
                self._finish(request, self._output(request), "length")

    def _with_sampling(self, chunk: ScheduledChunk, drafts: bool) -> ScheduledChunk | None:
        """Adds to a chunk what decides the next token, and if the step has `drafts`, the tokens that may follow."""
        request = self.scheduler.running[chunk.request_id]
        if chunk.end < len(request) or not request.max_tokens:
            return chunk
        drafter = request.drafter if drafts else None
        draft = drafter.draft(request.output, self.scheduler.draft_room(request)) if drafter else []
        try:
            sampling = request.sampling_metadata(draft)
        except Exception as error:
            self._fail(request, error)
            return None
        draft = drafter.cut(draft[: len(sampling) - 1]) if drafter and draft else []
        return chunk._replace(token_ids=chunk.token_ids + draft, sampling=(*sampling[: len(draft) + 1],))

    def _run(self, chunks: list[ScheduledChunk]) -> list[ScheduledChunk]:
        """Runs chunks together. If that fails, it runs each alone, and fails only the requests that are at fault.

        Returns the chunks, or none if they are put off to shorter steps.
        """
        retried, self._out_of_memory = self._out_of_memory, False
        try:
            self._execute(chunks)
            return chunks
        except Exception as error:
            if not self.executor.survives_failure:
                raise
            if isinstance(error, GpuMemoryError) and self._shorten_steps(chunks):
                return []
            alone = len(chunks) == 1 and not chunks[0].draft
            failures, first = {chunks[0].request_id: error} if alone else {}, error
        for chunk in () if alone else chunks:
            try:
                plain = chunk._replace(token_ids=chunk.token_ids[:1], sampling=chunk.sampling[:1])
                self._execute([plain if chunk.draft else chunk])
            except Exception as error:
                failures[chunk.request_id] = error
        if len(failures) == len(chunks):
            # A shortage that hits all may pass, so they are dropped only if it hits them again.
            self._out_of_memory = not retried and all(isinstance(each, MemoryError) for each in failures.values())
            if self._out_of_memory or not all(isinstance(each, REQUEST_ERRORS) for each in failures.values()):
                raise first
        for request_id, cause in failures.items():
            self._fail(self.scheduler.running[request_id], cause)
        if not failures and not isinstance(first, REQUEST_ERRORS if any(x.draft for x in chunks) else MemoryError):
            raise first
        return chunks

    def _shorten_steps(self, chunks: list[ScheduledChunk]) -> bool:
        """Halves the steps from now on, if these chunks have prompt tokens enough."""
        half = sum(len(chunk.token_ids) for chunk in chunks if not chunk.is_decode) // 2
        if half >= MIN_STEP_TOKENS:
            self.scheduler.max_tokens = half
            logger.warning("GPU memory has run short, so steps now have at most %d tokens.", half)
        return half >= MIN_STEP_TOKENS

    @reported
    def _execute(self, chunks: list[ScheduledChunk]) -> None:
        blocks_for = self.scheduler.cache.capacity.blocks_for
        self._persistence.make_room(sum(blocks_for(len(chunk.token_ids)) + 1 for chunk in chunks))
        samples = self.executor.execute(chunks)
        for chunk in chunks:
            request = self.scheduler.running[chunk.request_id]
            self.scheduler.update(request, chunk.end - len(chunk.draft), chunk.checkpoints)
            if request.id in samples:
                self._accept(request, chunk, samples[request.id])
            elif request.computed == len(request):
                self._finish(request, self._output(request), "length")
            else:
                if chunk.past // SEGMENT_TOKENS < chunk.end // SEGMENT_TOKENS:  # so that a kill loses little
                    self._persistence.save(request)
                self.outputs.append(self._output(request))

    def _accept(self, request: Request, chunk: ScheduledChunk, samples: list[Sample]) -> None:
        """Takes a step's samples for as long as they bear out its draft, and reports each in an output of its own.

        Each was drawn as it would have been without a draft, so the answer is the same, with any sampling and seed.
        """
        for sample, drafted in itertools.zip_longest(samples, chunk.draft):
            output = self._take(request, sample)
            if output.finish_reason or sample.token_id != drafted:
                break
            self.outputs.append(output)
            self.scheduler.update(request, request.computed + 1, ())
        if request.computed < chunk.end:
            self.executor.apply(Reject(chunk.sequence_id, request.computed))
        if request.drafter and chunk.draft:
            request.drafter.record(len(chunk.draft), request.computed - chunk.past - 1, len(request.output))
        self._finish(request, output, output.finish_reason) if output.finish_reason else self.outputs.append(output)

    def _take(self, request: Request, sample: Sample) -> RequestOutput:
        """Appends a request's new token, and returns the output that reports it."""
        token, params, output = sample.token_id, request.params, self._output(request)
        if token == FAILED:
            message = f"the model's logits are not finite in {self.model.dtype}; try dtype 'bfloat16' or 'float32'"
            return self._failure(request, ValueError(message))
        request.append(token)
        self._generated += 1
        output.token_ids, output.logprobs = [token], None if sample.logprobs is None else [sample.logprobs]
        ended = token in self.eos_token_ids and not params.ignore_eos
        reason = "stop" if ended else "length" if len(request.output) == request.max_tokens else None
        try:
            if request.detokenizer is not None:
                output.text = request.detokenizer.add([] if ended else [token], last=reason is not None)
                output.stop_string = request.detokenizer.stop_string
            output.finish_reason = reason if output.stop_string is None else "stop"
            if request.constraint is not None and output.finish_reason is None:
                request.constraint.advance(token)
        except Exception as error:
            return self._failure(request, error)
        return output

    def _output(self, request: Request) -> RequestOutput:
        return RequestOutput(
            request.id,
            logprobs=None if request.params.logprobs is None else [],
            prompt_tokens=len(request.prompt),
            cached_tokens=request.cached_tokens,
            matched_tokens=request.matched_tokens,
            computed_tokens=request.computed,
        )

    def _failure(self, request: Request, error: Exception) -> RequestOutput:
        error.request_id = request.id  # type: ignore[attr-defined]
        return dataclasses.replace(self._output(request), error=error, finish_reason="error")

    def _fail(self, request: Request, error: Exception) -> None:
        self._finish(request, self._failure(request, error), "error")

    def _finish(self, request: Request, output: RequestOutput, reason: str) -> None:
        assert request.prefix is not None
        output.finish_reason, output.usage = reason, self.executor.worker.sequences[request.prefix.id].usage()
        self.outputs.append(output)
        self._persistence.save(request)
        self.scheduler.remove(request.id)


def _apply(executor: executors.UniProcExecutor, commands: deque[Command]) -> None:
    while commands:
        executor.apply(commands.popleft())


def _check_before_loading(config: Config) -> None:
    """Refuses what can be refused before any weights are read."""
    spec = ModelSpec.of(config.hf_config)
    options_of(config, torch.float32)
    if config.tensor_parallel_size > 1:
        if not getattr(config.text_config, "base_model_tp_plan", None):
            raise refusal(spec.model_type, "transformers has no plan for it, so tensor_parallel_size needs to be 1")
        if config.load_format == "dummy":
            raise ValueError("load_format is 'dummy', and tensor parallelism needs weights to read")
    if config.cache_dir is not None:
        os.makedirs(config.cache_dir, mode=0o700, exist_ok=True)
        if not os.access(config.cache_dir, os.R_OK | os.W_OK | os.X_OK):
            raise PermissionError(f"cache_dir is '{config.cache_dir}', and needs to be a folder that can be written")
