"""The engine's prefixes on disk: files that users load and save, and the disk tier."""

import functools
import itertools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from sparse_kv.cache.io import blocks, model_file
from sparse_kv.cache.io.identity import LATER_SETTINGS, ModelIdentity
from sparse_kv.cache.io.model_file import CacheInfo, ModelFile
from sparse_kv.cache.io.sequences import SavedSequences
from sparse_kv.cache.io.tensor_file import Reader
from sparse_kv.cache.sequence import Sequence
from sparse_kv.core.native import cpu
from sparse_kv.engine.commands import Command, Load, Save
from sparse_kv.engine.disk_tier import DiskTier
from sparse_kv.engine.model import Model
from sparse_kv.engine.prefix_cache import MIN_SHARED
from sparse_kv.engine.radix_tree import Match, common_prefix
from sparse_kv.engine.request import Request
from sparse_kv.engine.scheduler import Scheduler
from sparse_kv.engine.worker import WorkerInfo
from sparse_kv.models.checkpoints import float32_vectors
from sparse_kv.models.gguf.locate import is_gguf

logger = logging.getLogger("sparse_kv")


class Persistence:
    """Has the worker load and save sequences, and keeps the prefix cache's records in step.

    `apply` has the worker carry out the prefix cache's commands, and then any that it is given.
    """

    def __init__(
        self, model: Model, worker: WorkerInfo, scheduler: Scheduler, apply: Callable[[Command | None], Any]
    ) -> None:
        self._model, self._worker, self._scheduler, self._apply = model, worker, scheduler, apply
        self._cache, self._recurrent, own = scheduler.cache, model.spec.recurrent_layers, model.options
        self.disk: DiskTier | None = None
        # Read now, since the checkpoint's files may change while the engine runs.
        rounded = own.cache_dir is not None and own.load_format != "dummy" and worker.weights.dtype.itemsize == 2
        self._float32_vectors = float32_vectors(model.name) if rounded and not is_gguf(model.name) else []
        self.identify()

    def identify(self) -> None:
        """Takes the model's weights as they are now for those that make the keys and values."""
        own, cache, options = self._model.options, self._worker.cache, self._worker.cache.options
        self._identity = ModelIdentity(self._worker.weights, self._model.config)
        if self.disk is not None:
            self.disk.close()
        if own.cache_dir is None:
            return
        shared = {
            "quantization": self._identity.quantization,
            "cache": [blocks.describe(cache.store)["selector"], options.kv_type, options.v_type],
        }
        # The selection shapes the keys of generated tokens and short prompts. `auto` also takes what was read densely.
        extends = ["auto", 1] if own.extend_tokens == "auto" else [own.extend_tokens]
        selections = [[options.selection(0), tokens] for tokens in extends] if options.sparse else [None]
        named = options.policy and [type(options.policy).__qualname__, repr(options.policy)]
        policies = ["auto", None] if own.prefill == "auto" else [named]
        facts = [
            shared | {"model": model, "selection": selection, "policy": policy}
            for model, selection, policy in itertools.product(self._usable_models(), selections, policies)
        ]
        self.disk = DiskTier(own.cache_dir, int(own.cache_dir_gb * 1e9), facts, cache, self._model.spec)

    def _usable_models(self) -> list[list[Any]]:
        """Describes the models whose rows serve this one: itself, then itself in float32 and under earlier keys."""
        identity, dtype = self._identity, self._worker.weights.dtype
        digests = {dtype: identity.weights}
        if dtype != torch.float32:
            digests[torch.float32] = identity.weights_in_float32(self._float32_vectors, dtype)
        fewer = {name: value for name, value in identity.settings.items() if name not in LATER_SETTINGS}
        return [
            [settings, weights, str(computed), self._model.long_rope]
            for settings in (identity.settings, fewer)
            for computed, weights in digests.items()
        ]

    def restore(self, request: Request) -> None:
        """Continues a request that has just started with what the disk tier has of its prompt."""
        while self.disk is not None and request.prefix is not None:
            match, matched = self.disk.match(request.reusable)
            if not request.resumed:
                request.matched_tokens = max(request.matched_tokens, matched)
            if match.length < request.computed + MIN_SHARED:
                return
            self.make_room(self._cache.plan.blocks_for(match.length - request.computed) + 1)
            try:
                loaded = self._apply(Load(request.prefix.id, functools.partial(self.disk.load, match)))
            except (MemoryError, OSError) as error:
                return logger.warning("A cached prefix is not loaded, and its prompt is read again: %s", error)
            if loaded:
                self._scheduler.update(request, match.length, (match.length,) if self._recurrent else ())
                request.cached_tokens = request.cached_tokens if request.resumed else match.length
                request.was_on_disk = True

    def save(self, request: Request) -> None:
        """Starts writing what the disk tier lacks of a running request."""
        if self.disk is not None and request.prefix is not None and request.prefix.savable:
            tokens = request.cache_ids(0, request.computed)
            self._apply(Save(request.prefix.id, functools.partial(self.disk.save, tokens)))

    def make_room(self, blocks: int) -> None:
        """Waits for the disk tier if its writes hold blocks that have been evicted, and that a step may need."""
        if self.disk is not None and self.disk.busy and self._worker.cache.store.native.free_blocks() < blocks:
            self.disk.flush()

    def load_prefix(self, path: str, start_of: np.ndarray | None) -> np.ndarray:
        """Keeps a saved cache as a prefix, and returns its tokens. A part of one comes with its checkpoints."""
        cache, plan, device = self._cache, self._cache.plan, self._model.device
        with Reader(path) as reader:
            file = ModelFile(reader)
            self._identity.check(reader)
            tokens, checkpoints = self._checked_tokens(file), []
            if start_of is not None:
                length = common_prefix(tokens, start_of)
                if self._recurrent:
                    checkpoints = [at for at in file.checkpoints if at <= length]
                    length = length if length == file.position else max(checkpoints, default=0)
                if not len(tokens := tokens[:length]):
                    return tokens
            if len(tokens) > plan.max_model_len:
                raise reader.refusal(f"holds {len(tokens)} tokens, and max_model_len is {plan.max_model_len}")
            saved = SavedSequences(reader, self._worker.cache, device, len(tokens), reblock=True)

            def read(sequence: Sequence) -> Sequence:
                self.make_room(plan.blocks_for(len(tokens)))
                file.load(saved, [sequence], self._recurrent, device)
                file.load_checkpoints(sequence, checkpoints, self._recurrent)
                return sequence

            if (prefix := cache.open(Match(), len(tokens))) is None:
                raise MemoryError(
                    f"{path} needs {plan.blocks_for(len(tokens))} blocks, and running requests leave "
                    f"fewer of num_kvcache_blocks ({plan.host_blocks}); raise that, or load it later"
                )
            try:
                self._apply(Load(prefix.id, read, is_whole=True))
                cache.extend(prefix, tokens, checkpoints)
                prefix.is_document, prefix.savable = True, False  # other settings may have shaped it
            finally:
                cache.retire(prefix)
                self._apply(None)
        return tokens

    def save_prefix(self, path: str, tokens: np.ndarray, notes: Mapping[str, Any]) -> None:
        """Writes a document that is in the prefix cache, as a file that SparseCache can load too."""
        cache, (match, _) = self._worker.cache, self._cache.match(tokens)
        if match.key is None or not self._cache.prefixes[match.key].length == match.length == len(tokens):
            raise RuntimeError("the document is not in the prefix cache; read it before saving it")
        info = CacheInfo(long_rope=self._model.long_rope, token_ids=torch.from_numpy(tokens)[None], notes=notes)
        self._apply(
            Save(
                match.key, lambda x: model_file.save(path, cache, [x], self._identity, info, cpu.TILE, checkpoints=True)
            )
        )

    def _checked_tokens(self, file: ModelFile) -> np.ndarray:
        reader, ids = file.reader, file.info.token_ids
        if ids is None or (self._recurrent and ids.shape[1] < file.position):
            raise reader.refusal("does not name all its tokens; save the cache again with token_ids=")
        if file.count > 1 or reader.integers("0.padding", file.position):
            raise reader.refusal("has several sequences or padding, and a prefix needs one sequence with none")
        if file.info.position_offsets:
            raise reader.refusal("holds an image, so only SparseCache can continue it")
        if file.info.long_rope != self._model.long_rope:
            side = "above" if file.info.long_rope else "at most"
            raise reader.refusal(
                f"has LongRoPE's other table, and needs a max_model_len {side} {self._model.spec.rope_switch}"
            )
        return ids[0].numpy().astype(np.int32)
