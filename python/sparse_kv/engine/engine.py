"""The engine: requests go in, and each step gives outputs. LLM, the commands and the server all run on it."""

import dataclasses
import functools
import itertools
import logging
import os
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from sparse_kv.cache.io.identity import WeightsStamp
from sparse_kv.core import checks, interrupts
from sparse_kv.core.memory import GpuMemoryError, reported
from sparse_kv.core.native import cpu
from sparse_kv.engine import executors, tokenizer
from sparse_kv.engine.checkpointing import prompt_boundaries
from sparse_kv.engine.commands import Command, Draft, GetUsage, Reject, ReleasePages, ResetGraphs, ScheduledChunk
from sparse_kv.engine.detokenizer import Detokenizer
from sparse_kv.engine.disk_tier import SEGMENT_TOKENS
from sparse_kv.engine.drafter import HEAD_COSTS, Drafter, cut
from sparse_kv.engine.model import Model
from sparse_kv.engine.output_processor import error_output, progress_output, scored_output, token_output
from sparse_kv.engine.outputs import RequestOutput
from sparse_kv.engine.persistence import Persistence
from sparse_kv.engine.prefix_cache import PrefixCache
from sparse_kv.engine.request import CacheSalt, Constraint, ContextLengthError, Request, SavedPrefix
from sparse_kv.engine.sampler import Sample
from sparse_kv.engine.sampling import SamplingParams
from sparse_kv.engine.scheduler import Scheduler
from sparse_kv.engine.worker import Worker, WorkerInfo
from sparse_kv.models.spec import refusal
from sparse_kv.policies.base import SparsePolicy

logger = logging.getLogger("sparse_kv")

# What a request's own tokens can cause: values that the format cannot hold, or too little memory.
REQUEST_ERRORS = (ValueError, MemoryError)
# The most decodes beside which drafts pay. More share the weights' cost already, and on a GPU would lose their graph.
MAX_DRAFTING = {"cpu": 4, "cuda": 1}
# How often decode steps look at the host's free memory.
MEMORY_CHECK_SECONDS = 0.25


class Engine:
    """Schedules requests onto a model. Only `new_request` may be called from several threads."""

    @reported
    def __init__(self, model: Model, make_worker: executors.MakeWorker = Worker) -> None:
        _check_before_loading(model)
        self.model, self.tokenizer, self.eos_token_ids = model, model.tokenizer, model.eos_token_ids
        self.executor, self.closed = executors.start(model, make_worker), False
        self.plan, self.vocab_size, self._has_head = self.info.plan, self.info.vocab_size, self.info.has_head
        self.scheduler = Scheduler(PrefixCache(self.plan, self.info.gpu_state_bytes), self.plan.step_tokens)
        self.apply = functools.partial(_apply, self.executor, self.scheduler.cache.commands)
        self._persistence = Persistence(model, self.info, self.scheduler, self.apply)
        self._stamp, self._check_weights = WeightsStamp(self.info.weights), False
        # A rotary table that follows the call's last position would differ under a draft.
        self._max_drafting = 0 if model.spec.rope_reads_positions else MAX_DRAFTING[model.device.type]
        self._ids, self._outputs = itertools.count(), list[RequestOutput]()
        self._retrying, self._memory_checked = False, 0.0

    @property
    def info(self) -> WorkerInfo:
        self.check_open()
        return self.executor.info

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.waiting or self.scheduler.running or self._outputs)

    def cache_bytes(self) -> int:
        """The host memory that the blocks take."""
        return self.info.cache.store.native.bytes()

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
        salt: CacheSalt | None = None,
        saved: SavedPrefix | None = None,
        prompt_logprobs: bool = False,
    ) -> Request:
        """Checks a prompt of text or token ids, and makes a request of it.

        Without `reserve`, `max_tokens` is only a cap, and blocks are taken as the answer grows. A hybrid model takes
        checkpoints at the last `boundaries`, or else where the prompt ends. `max_cached` limits the reused prefix.
        With `prompt_logprobs` the whole prompt is computed, and the outputs have its tokens' log-probabilities.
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
            boundaries=prompt_boundaries(len(tokens), boundaries),
            salt=salt,
            saved=saved,
            prompt_logprobs=prompt_logprobs,
            max_cached=max_cached,
            constraint=constraint,
            detokenizer=self.tokenizer and Detokenizer(self.tokenizer, params.stops, skip_special_tokens, tokens),
            drafter=self._drafter(tokens),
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
                self._notice_writes()
                self._persistence.save(request)
            self.scheduler.remove(request_id)

    @reported
    def step(self, *, decode_only: bool = False) -> list[RequestOutput]:
        """Runs one forward pass, and returns its outputs. With `decode_only`, prompts wait.

        It raises only what no one request caused, and can then be called again. Ctrl-C takes effect between layers.
        """
        self.check_open()
        with interrupts.deferred():
            self._admit()
            chunks = self.scheduler.schedule(decode_only)
            decodes = all(chunk.is_decode for chunk in chunks)
            drafts = decodes and len(chunks) <= self._max_drafting
            chunks = [ready for chunk in chunks if (ready := self._with_sampling(chunk, drafts))]
            if not decodes or time.monotonic() > self._memory_checked + MEMORY_CHECK_SECONDS:
                self.follow_free_memory(chunks)
            self.apply()
            if chunks:
                self._run(chunks)
                self.apply()
        outputs, self._outputs = self._outputs, []
        return outputs

    def tokens_read(self, request: Request) -> int:
        """Returns how much of a prompt is done. Between the layers of a step, a share of its tokens counts too."""
        return request.computed if request.prefix is None else self.info.stored_tokens(request.prefix.id)

    def tidy(self) -> None:
        """Keeps the host's memory and the disk tier's folder within their limits, while there are no steps to do it."""
        self.follow_free_memory()
        if self._persistence.disk is not None:
            self._persistence.disk.collect()

    def follow_free_memory(self, chunks: Sequence[ScheduledChunk] = ()) -> None:
        """Gives idle prefixes back to the system while the host is short of memory, or would be after these chunks."""
        plan, self._memory_checked = self.plan, time.monotonic()
        missing = plan.host_reserve + self._new_blocks(chunks) * plan.block_bytes - cpu.available_memory()
        if missing > 0 and self.model.options.tensor_parallel_size == 1:  # ranks would each evict differently
            self.scheduler.cache.evict_idle(-(-missing // plan.block_bytes))
            self.apply(ReleasePages())

    @reported
    def load_prefix(self, path: Any, start_of: np.ndarray | None = None) -> np.ndarray:
        """Keeps a saved cache as a prefix, or as much of it as can begin the tokens `start_of`. Returns its tokens."""
        self.check_open()
        if (ranks := self.model.options.tensor_parallel_size) > 1:
            raise ValueError(f"tensor_parallel_size is {ranks}, and a saved cache needs 1")
        self._notice_new_weights()
        return self._persistence.load_prefix(checks.path("path", path), start_of)

    @reported
    def save_prefix(self, path: str, token_ids: Sequence[int], notes: Mapping[str, Any]) -> None:
        self._persistence.save_prefix(path, np.array(token_ids, np.int32), notes)

    def reset_prefix_cache(self) -> None:
        self.check_open()
        with interrupts.deferred():
            self.scheduler.cache.clear()
            self.apply()

    def close(self) -> None:
        """Aborts the requests, waits until the disk tier has what was computed, and frees the model and the cache."""
        if self.closed:
            return
        try:
            if self._persistence.disk is not None:
                self._notice_writes()
                self._persistence.disk.close()
                for request in list(self.scheduler.running.values()):
                    self._persistence.save(request)
                self._persistence.disk.flush()
        finally:
            self.closed = True
            del self._persistence
            self.executor.close()

    def _drafter(self, prompt: np.ndarray) -> Drafter | None:
        cost = HEAD_COSTS[self.model.device.type] if self._has_head else None
        return Drafter(prompt, most, head_cost=cost) if (most := self.plan.draft_tokens) else None

    def _room(self, prompt_tokens: int, wanted: int | None) -> int:
        """Returns how many tokens can follow a prompt, and refuses it if the `wanted` ones, or any, cannot."""
        plan, asked = self.plan, f"the prompt has {prompt_tokens} tokens and max_tokens is {wanted or 'at least 1'}"
        if prompt_tokens + (wanted or 1) > plan.max_model_len:
            message = f"{asked}, and together they need to fit in max_model_len ({plan.max_model_len})"
            raise ContextLengthError(message, prompt_tokens, plan.max_model_len)
        if (needed := plan.blocks_for(prompt_tokens + (wanted or 1) - 1)) > plan.host_blocks:
            raise ContextLengthError(
                f"{asked}, which needs {needed} blocks of {plan.block_size}, and num_kvcache_blocks is "
                f"{plan.host_blocks}; more fit with a smaller kv_type, a larger cache_gb, or enable_cpu_offload=True",
                prompt_tokens,
                plan.host_tokens,
            )
        return min(plan.max_model_len, plan.host_tokens + 1) - prompt_tokens

    def _notice_new_weights(self) -> None:
        """Forgets the prefixes if the user has changed the model's weights since they were computed."""
        self._check_weights = False
        if not self._stamp.matches(self.info.weights):
            logger.warning("The model's weights have changed, so the cached prefixes are dropped.")
            self.scheduler.cache.clear(hide_running=True)
            self.apply(ResetGraphs())
            self._persistence.identify()
            self._stamp = WeightsStamp(self.info.weights)

    def _notice_writes(self) -> None:
        """Looks for changed weights before a prefix is kept or reused. It would slow every decode step."""
        if self._stamp.written():
            self._notice_new_weights()

    def _admit(self) -> None:
        if self._check_weights:
            self._notice_new_weights()
        elif self.scheduler.waiting or not all(x.is_decoding for x in self.scheduler.running.values()):
            self._notice_writes()
        for request in self.scheduler.admit(self._reload):
            self._persistence.restore(request)
            if request.computed == len(request):  # a document that is cached whole
                self._emit(request, progress_output(request))
        self.apply()

    def _reload(self, request: Request) -> None:
        """Loads the saved cache that a request starts from, if that has been evicted."""
        if (saved := request.saved) is None or self.scheduler.cache.match(request.reusable)[0].length >= saved.length:
            return
        try:
            if len(self.load_prefix(saved.path, request.prompt)) < saved.length:  # the file has changed
                request.saved = None
        except MemoryError:
            pass  # the request needs at least as much, so it waits, and this is tried again
        except (OSError, ValueError) as error:
            logger.warning("An evicted index is not loaded, and its document is read again: %s", error)
            request.saved = None

    def _with_sampling(self, chunk: ScheduledChunk, drafts: bool) -> ScheduledChunk | None:
        """Adds to a chunk what decides the next token, and if the step has `drafts`, the tokens that may follow."""
        request = self.scheduler.running[chunk.request_id]
        if request.unscored:
            chunk = chunk._replace(sampling=(*request.scoring_metadata(chunk.end),))
        if chunk.end < len(request) or not request.max_tokens:
            return chunk
        drafter = request.drafter if drafts else None

        def predict(count: int) -> Any:
            return self.apply(Draft(chunk.sequence_id, chunk.token_ids[-1], count))

        draft = drafter.draft(request.output, self.scheduler.draft_room(request), predict) if drafter else []
        try:
            sampling = request.sampling_metadata(draft)
        except Exception as error:
            self._emit(request, error_output(request, error))
            return None
        draft = cut(draft[: len(sampling) - 1], drafter.most) if drafter and draft else []
        return chunk._replace(
            token_ids=chunk.token_ids + draft, sampling=(*chunk.sampling, *sampling[: len(draft) + 1])
        )

    def _run(self, chunks: list[ScheduledChunk]) -> None:
        """Runs chunks together. If memory is short, it frees some, and leaves them to the next step."""
        try:
            samples = self._execute(chunks)
        except Exception as error:
            if not self.executor.survives_failure:
                raise
            if isinstance(error, MemoryError) and self._make_room(chunks, error):
                return
            self._run_apart(chunks, error)
        else:
            self._record(chunks, samples)
        self._retrying = False

    def _make_room(self, chunks: list[ScheduledChunk], shortage: MemoryError) -> bool:
        """Frees what is idle, and returns whether the step is worth another try."""
        first, self._retrying = not self._retrying, True
        self.follow_free_memory(chunks)
        if isinstance(shortage, GpuMemoryError):
            self.scheduler.cache.gpu.retain_within(0)
            return self.scheduler.shorten_steps(chunks) or first
        return first

    def _run_apart(self, chunks: list[ScheduledChunk], first: Exception) -> None:
        """Runs the chunks of a failed step each alone, with no draft, and fails only the requests that are at fault."""
        drafted = any(chunk.draft for chunk in chunks)
        failures = {} if len(chunks) > 1 or drafted else {chunks[0].request_id: first}
        for chunk in () if failures else chunks:
            plain = chunk._replace(token_ids=chunk.token_ids[:1], sampling=chunk.sampling[:1])
            alone = [plain if chunk.draft else chunk]
            try:
                samples = self._execute(alone)
            except Exception as error:
                failures[chunk.request_id] = error
            else:
                self._record(alone, samples)
        if len(failures) == len(chunks) and not all(isinstance(each, REQUEST_ERRORS) for each in failures.values()):
            raise first
        for request_id, cause in failures.items():
            self._emit(request := self.scheduler.running[request_id], error_output(request, cause))
        if not failures and not isinstance(first, REQUEST_ERRORS if drafted else MemoryError):
            raise first

    def _new_blocks(self, chunks: Sequence[ScheduledChunk]) -> int:
        """The most blocks that chunks take from the store."""
        return sum(self.plan.blocks_for(len(chunk.token_ids)) + 1 for chunk in chunks)

    @reported
    def _execute(self, chunks: list[ScheduledChunk]) -> dict[int, list[Sample]]:
        self._persistence.make_room(self._new_blocks(chunks))
        return self.executor.execute(chunks)

    def _record(self, chunks: list[ScheduledChunk], samples: Mapping[int, list[Sample]]) -> None:
        """Turns a step's samples into outputs. The sequences have moved on, so a failure here must not repeat it."""
        if not all(chunk.is_decode for chunk in chunks):
            self.scheduler.lengthen_steps()
        for chunk in chunks:
            request = self.scheduler.running[chunk.request_id]
            self.scheduler.update(request, chunk.end - len(chunk.draft), chunk.checkpoints)
            scored, drawn = (own := samples.get(request.id, []))[: request.unscored], own[request.unscored :]
            output = scored_output(request, scored) if scored else progress_output(request)
            if drawn and output.error is None:
                scores, output = output.prompt_logprobs, self._accept(request, chunk, drawn)
                output.prompt_logprobs = scores
            output.prefill_tokens = 0 if chunk.is_decode else len(chunk.token_ids)
            if not drawn and chunk.past // SEGMENT_TOKENS < chunk.end // SEGMENT_TOKENS:
                self._persistence.save(request)  # so that a kill loses little
            self._emit(request, output)

    def _accept(self, request: Request, chunk: ScheduledChunk, samples: list[Sample]) -> RequestOutput:
        """Takes a step's samples for as long as they bear out its draft. It reports all but the last, and returns that.

        Each was drawn as it would have been without a draft, so the answer is the same, with any sampling and seed.
        """
        for sample, drafted in itertools.zip_longest(samples, chunk.draft):
            output = token_output(request, sample, self.eos_token_ids)
            if output.finish_reason or sample.token_id != drafted:
                break
            self._emit(request, output)
            self.scheduler.update(request, request.computed + 1, ())
        if request.computed < chunk.end:
            self.executor.apply(Reject(chunk.sequence_id, request.computed))
        if request.drafter and chunk.draft:
            request.drafter.record(len(chunk.draft), request.computed - chunk.past - 1, len(request.output))
        return output

    def _emit(self, request: Request, output: RequestOutput) -> None:
        """Keeps an output for `step` to return, and ends its request if it is the last."""
        self._outputs.append(output)
        if output.finish_reason and request.prefix is not None:
            output.usage = self.apply(GetUsage(request.prefix.id))
            self.abort(request.id)


def _apply(executor: executors.UniProcExecutor, queue: deque[Command], command: Command | None = None) -> Any:
    """Has the workers carry out the prefix cache's commands, and then one more, whose answer it returns."""
    while queue:
        executor.apply(queue.popleft())
    return None if command is None else executor.apply(command)


def _check_before_loading(model: Model) -> None:
    """Refuses what can be refused before any weights are read."""
    options = model.options
    model.cache_options()
    if options.tensor_parallel_size > 1:
        if not getattr(model.text_config, "base_model_tp_plan", None):
            raise refusal(
                model.spec.model_type, "transformers has no plan for it, so tensor_parallel_size needs to be 1"
            )
        if options.load_format == "dummy":
            raise ValueError("load_format is 'dummy', and tensor parallelism needs weights to read")
    if options.cache_dir is not None:
        for part in options.policy._parts() if options.policy else ():
            if vars(part) and type(part).__repr__ is SparsePolicy.__repr__:
                raise ValueError(
                    f"cache_dir is given, and needs {type(part).__name__} to show its settings in __repr__"
                )
        os.makedirs(options.cache_dir, mode=0o700, exist_ok=True)
        if not os.access(options.cache_dir, os.R_OK | os.W_OK | os.X_OK):
            raise PermissionError(f"cache_dir is '{options.cache_dir}', and needs to be a folder that can be written")
