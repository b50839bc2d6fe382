"""SparseCache: a transformers Cache that lives quantized in host memory."""

import os
from collections.abc import Sequence
from typing import Any, Literal, NoReturn

import torch
from transformers.cache_utils import Cache

from sparse_kv.attention import sparsity_log
from sparse_kv.cache.io import identity, model_file
from sparse_kv.cache.io.blocks import STORAGE
from sparse_kv.cache.io.identity import ModelIdentity, WeightsStamp
from sparse_kv.cache.io.model_file import CacheInfo, ModelFile
from sparse_kv.cache.io.sequences import SavedSequences
from sparse_kv.cache.io.tensor_file import Reader
from sparse_kv.cache.usage import AttentionUsage
from sparse_kv.core import checks, memory
from sparse_kv.core.options import ANCHORS, BY_LENGTH, TOKEN_ANCHORS, UNLIMITED, CacheOptions, Shape
from sparse_kv.hf import caller
from sparse_kv.hf.decode_step import DecodeStep
from sparse_kv.hf.session import RETURNED_TO, Session
from sparse_kv.models.hook import cache_layers
from sparse_kv.models.spec import ModelSpec
from sparse_kv.policies.base import SparsePolicy, checked_policy
from sparse_kv.policies.hybrid import HybridPolicy
from sparse_kv.policies.translate import with_policy


class _LeftOut(str):
    """A default that can be told from the same string given by the user."""


# Equal to "auto", but beside a policy it differs from an "auto" that the user wrote.
BUDGET_LEFT_OUT: Any = _LeftOut("auto")
# The constructor's other arguments go to CacheOptions under their own names.
NOT_OPTIONS = ("self", "config", "threads_num", "device", "use_attn_sparsity", "attn_sparsity_path", "policy")


def _beside(policy: SparsePolicy, given: list[str]) -> SparsePolicy:
    """Fits a policy to the settings of the cache's own selector that the user also gave."""
    half = checked_policy("policy", policy)._for_phase(is_prefill=False)
    if not given or half is None:
        return policy
    if not policy.supports_decode:
        return HybridPolicy(policy, None)
    raise ValueError(f"{given[0]} was given, and the policy {policy!r} decides what is decoded; leave one of them out")


class SparseCache(Cache):
    """A cache for models loaded with ``attn_implementation="sparse_kv"``. It needs only `config`, and grows as needed.

    `budget` caps the tokens attended at a decode step, sink and window included, as a mean over a layer's KV heads.
    None is dense; "auto" grows with the length. Under a budget, a call of up to `extend_tokens` is sparse too.
    docs/settings.md explains the others.
    """

    def __init__(
        self,
        config: Any,
        budget: int | Literal["auto"] | None = BUDGET_LEFT_OUT,
        kv_type: str = "Q8_0",
        *,
        v_type: str | None = None,
        key_transform: bool | None = None,
        anchor_type: str = "SKETCH",
        anchor_num: int | None = None,
        block_size: int | None = None,
        block_selection_mode: str = "SEPARATE",
        local_windows_len: int | None = None,
        topk: int | None = None,
        dense_layer_num: int = 0,
        layer_step: int = 1,
        token_step: int = 1,
        preselect_block: bool = False,
        preselect_block_count: int = 96,
        prefill_chunk_size: int = 20480,
        max_seq_len: int | None = None,
        threads_num: int | None = None,
        device: torch.device | str | int | None = None,
        use_attn_sparsity: bool = False,
        attn_sparsity_path: str | os.PathLike[str] = sparsity_log.DEFAULT_PATH,
        policy: SparsePolicy | None = None,
        extend_tokens: int = 1,
        gpu_cache_gb: float | Literal["auto"] = 0.0,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name not in NOT_OPTIONS}
        spec = ModelSpec.of(config)
        # A saved file keeps the arguments that decide results. The others belong to a process, or to its storage.
        self._arguments = {name: value for name, value in arguments.items() if name not in (*STORAGE, "gpu_cache_gb")}
        if budget is None and topk is not None:
            raise ValueError(f"topk is {topk!r}, and budget=None means dense attention; leave one of them out")
        if budget == "auto":
            tokens = BY_LENGTH if topk is None else UNLIMITED
        else:
            tokens = UNLIMITED if budget is None else checks.integer("budget", budget, 1)
        by_token = checks.choice("anchor_type", anchor_type, ANCHORS) in TOKEN_ANCHORS
        arguments |= {
            "block_size": (128 if by_token else 16) if block_size is None else block_size,
            "budget": tokens,
            "topk": UNLIMITED if topk is None else topk,
            "local_windows_len": 128 if local_windows_len is None and tokens == UNLIMITED else local_windows_len,
            "max_seq_len": checks.MAX_TOKENS if max_seq_len is None else max_seq_len,
        }
        options = CacheOptions(**arguments)
        if policy is not None:
            given = {
                "budget": budget is not None and budget is not BUDGET_LEFT_OUT,
                "topk": topk is not None,
                "anchor_type": options.anchor_type != "SKETCH",
                "anchor_num": anchor_num is not None,
                "block_selection_mode": options.block_selection_mode != "SEPARATE",
                "local_windows_len": local_windows_len is not None,
            }
            options = with_policy(options, _beside(policy, [name for name in given if given[name]]))
        threads = None if threads_num is None else checks.integer("threads_num", threads_num, 1)
        log = attn_sparsity_path if checks.flag("use_attn_sparsity", use_attn_sparsity) else None
        self._use(Session(spec, options, threads, None if device is None else checks.device("device", device), log))

    def _use(self, session: Session) -> None:
        self._session = session
        super().__init__(layers=cache_layers(session, session.buffers))

    def __bool__(self) -> bool:
        # Phi-3's generate silently swaps a true cache for its own on crossing its original length. A false one is
        # kept, and the session then either continues correctly or says why it cannot.
        return not self._session.spec.drops_cache

    def __repr__(self) -> str:
        options, tokens = self._session.options, self._session.position()
        return f"SparseCache(tokens={tokens}, kv_type={options.kv_type}, anchor_type={options.anchor_type})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a SparseCache cannot be pickled; write it to a file with its save method")

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> "SparseCache":
        other = type(self).__new__(type(self))
        other._arguments = self._arguments
        other._use(self._session.fork())
        return other

    __copy__ = __deepcopy__

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._session.position()

    @property
    def batch_size(self) -> int:
        return len(self._session.sequences) or -1

    @property
    def is_initialized(self) -> bool:
        return self._session.position() > 0

    def truncate(self, length: int) -> None:
        """Rewinds to the first `length` tokens, counted as `get_seq_length` does, padding included.

        A hybrid model can rewind only to where a call of several tokens began or ended.
        """
        self._session.truncate(checks.integer("length", length, 0, self._session.position()))
        if not length and self._session.backend is not None:
            self._session.backend.cache.reset_policy()

    def crop(self, tokens_to_remove: int) -> None:
        """Removes the latest tokens. As in transformers, their number is given as a negative one."""
        count = -checks.integer("tokens_to_remove", tokens_to_remove, -checks.MAX_TOKENS, 0)
        if count and count >= self._session.position():
            self.reset()
        else:
            self._session.crop(count)

    def activate_past_recording(self, *args: Any, **kwargs: Any) -> None:
        """Hears from `generate` that it will verify drafts, and remove the tokens that it rejects."""
        self._session.assisted = True
        super().activate_past_recording(*args, **kwargs)

    def reset(self) -> None:
        self.truncate(0)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        rows = torch.arange(len(self._session.sequences))
        self.batch_select_indices(rows.repeat_interleave(checks.integer("repeats", repeats, 1)))

    def batch_select_indices(self, indices: torch.Tensor | Sequence[int]) -> None:
        if self._session.position():
            rows = torch.arange(len(self._session.sequences))[torch.as_tensor(indices).cpu()]
            self._session.select(rows.tolist())

    def capture(self, model: torch.nn.Module) -> DecodeStep:
        """Returns a function from the next token ids, [batch, 1], to their logits, [batch, vocabulary].

        On a GPU each call replays one CUDA graph, with the CPU's attention in it. On the CPU it calls the model, as it
        does one that counts positions itself.
        """
        return DecodeStep(model, self, self._session)

    @memory.reported
    def save(self, path: str | os.PathLike[str], *, model: Any = None, token_ids: torch.Tensor | None = None) -> None:
        """Writes the cache to a file. `model` is needed only if the one that filled it has been deleted."""
        path, session = checks.path("path", path), self._session
        session.conclude()
        if session.backend is None or not session.position():
            raise RuntimeError("the cache is empty; run a prompt through the model before saving it")
        if model is None and (model := session.filled_by and session.filled_by.model()) is None:
            raise RuntimeError(
                "the model that filled this cache is gone, and a file must identify it; pass it as model="
            )
        if session.filled_by and not session.filled_by.matches(model):
            raise RuntimeError(
                "the model's weights are not those that filled this cache; reset the cache, and read the prompt again"
            )
        if token_ids is not None:
            size = (len(session.sequences), session.position())
            checks.tensor("token_ids", token_ids, size, (torch.int64, torch.int32), None)
        arguments = {name: value for name, value in self._arguments.items() if value is not BUDGET_LEFT_OUT}
        ids = self.token_ids if token_ids is None else token_ids
        info = CacheInfo(
            arguments, session.steps, session.inputs.long_rope, ids, position_offsets=session.inputs.offsets
        )
        session.backend.synchronize()
        model_file.save(path, session.backend.cache, session.sequences, ModelIdentity(model), info)

    @classmethod
    @memory.reported
    def load(cls, path: str | os.PathLike[str], model: Any, **options: Any) -> "SparseCache":
        """Returns the cache that was saved, if `model` made it. `options` replace the constructor's that it had."""
        decoder = identity.decoder_of(model)
        with Reader(checks.path("path", path)) as reader:
            file = ModelFile(reader)
            ModelIdentity(decoder).check(reader)
            kept = cls(model.config)._arguments  # a model that is not supported is not blamed on the file
            with reader.parsing():
                arguments = {name: value for name, value in file.info.arguments.items() if name in kept}
                arguments |= {name: file.storage[name] for name in STORAGE}
                cls(model.config, **arguments)
                shape = Shape.checked(**{name: file.storage[name] for name in Shape.__annotations__})
            if file.policy is not None and "policy" not in options:
                raise reader.refusal(f"was saved with the policy {file.policy}; pass it, or None, as policy=")
            cache = cls(model.config, **{**arguments, **options})
            session, weight = cache._session, next(x for x in decoder.parameters() if x.is_floating_point())
            device = checks.device("the model's device", weight.device)
            heads = (shape.kv_heads, session.spec.shape.q_heads, shape.head_dim)
            kv_cache = session.open(file.count, heads, device.type == "cuda").cache
            file.load(
                SavedSequences(reader, kv_cache, device), session.sequences, session.spec.recurrent_layers, device
            )
            if not caller.restore_offsets(model, file.info.position_offsets):
                raise reader.refusal("holds an image, and needs the multimodal model that read it")
        for sequence in session.sequences:  # a convolution computes in its state's dtype
            sequence.recurrent = {
                name: x.to(weight.dtype if ".conv." in name else torch.promote_types(x.dtype, weight.dtype))
                for name, x in sequence.recurrent.items()
            }
        kv_cache.params = dict(enumerate(file.params))
        session.filled_by, session.steps = WeightsStamp(decoder), file.info.steps
        session.inputs.long_rope, session.inputs.token_ids = file.info.long_rope, file.info.token_ids
        session.inputs.offsets = file.info.position_offsets
        session.save_checkpoint(RETURNED_TO)
        return cache

    @property
    def token_ids(self) -> torch.Tensor | None:
        """The first tokens, [batch, tokens], if the file that this cache came from named them."""
        return self._session.inputs.token_ids

    def stats(self) -> dict[str, int | float]:
        """Reports the bytes held, and the tokens attended by decode steps, per KV head. docs/api.md lists the keys."""
        backend, sequences = self._session.backend, self._session.sequences
        usage = AttentionUsage()
        sizes = {"cpu": 0, "cuda": 0}
        if backend is not None:
            backend.synchronize()
            usage = sum((sequence.usage() for sequence in sequences), usage)
            sizes["cpu"] = backend.cache.store.native.bytes() + sum(x.bytes("cpu") for x in sequences)
            sizes["cuda"] = sum(x.bytes() for x in backend.devices.values()) + sum(x.bytes("cuda") for x in sequences)
        return {
            "tokens": self._session.position(),
            "bytes": sizes["cpu"],
            "gpu_bytes": sizes["cuda"],
            "tokens_attended": usage.latest,
            "max_tokens_attended": usage.most,
            "attended_share": usage.attended_share,
            "prefill_density": usage.prefill_density,
        }
