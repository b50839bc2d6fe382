"""SparseCache: a transformers Cache that lives quantized in host memory."""

import os
from collections.abc import Sequence
from typing import Any, Literal

import torch
from transformers.cache_utils import Cache, CacheLayerMixin

from sparse_kv.core import checks, sparsity_log
from sparse_kv.core.options import ANCHORS, BY_LENGTH, TOKEN_ANCHORS, UNLIMITED, Options, Shape
from sparse_kv.hf import saved
from sparse_kv.hf.attention import OUR_OFFSET, Handoff
from sparse_kv.hf.graph import DecodeStep
from sparse_kv.hf.saved_origin import Origin
from sparse_kv.hf.session import Session
from sparse_kv.hf.state_layer import StateLayer
from sparse_kv.hf.support import Traits
from sparse_kv.policies.base import SparsePolicy, checked_policy
from sparse_kv.policies.hybrid import HybridPolicy
from sparse_kv.policies.translate import with_policy


class _LeftOut(str):
    pass


# Equal to "auto", but beside a policy it differs from an "auto" that the user wrote.
BUDGET_LEFT_OUT: Any = _LeftOut("auto")


def _beside(policy: SparsePolicy, given: list[str]) -> SparsePolicy:
    """The policy, where the user also gave these settings of the cache's own selector."""
    half = checked_policy("policy", policy)._half(is_prefill=False)
    if not given or half is None:
        return policy
    if not policy.supports_decode:
        return HybridPolicy(policy, None)
    raise ValueError(f"{given[0]} was given, and the policy {policy!r} decides what is decoded; leave one of them out")


class _Layer(CacheLayerMixin):
    is_croppable = True
    is_sliding = False  # every layer keeps all its tokens, so that it can rewind
    supports_early_init = False

    def __init__(self, session: Session, index: int) -> None:
        super().__init__()
        self._session, self._index = session, index

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """Blocks are taken as tokens arrive, so there is nothing to set up."""

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Any, Any]:
        handoff = Handoff(self._session, self._index, key_states, value_states)
        return handoff, handoff

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        self._session.expect(query_length)
        return self._session.seen + query_length, OUR_OFFSET

    def get_seq_length(self) -> int:
        return self._session.seen

    def get_max_length(self) -> int:
        limit = self._session.options.max_seq_len
        return -1 if limit == checks.MAX_TOKENS else limit


class SparseCache(Cache):
    """For models loaded with ``attn_implementation="sparse_kv"``. It needs only `config`, and grows as needed.

    `budget` caps the tokens attended at a decode step, sink and window included, as a mean over a layer's KV heads.
    None is dense; "auto" grows with the length. docs/settings.md explains the others.
    """

    _session_type = Session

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
    ) -> None:
        origin = Origin.of(locals(), BUDGET_LEFT_OUT)
        traits = Traits.of(config)
        if budget is None and topk is not None:
            raise ValueError(f"topk is {topk!r}, and budget=None means dense attention; leave one of them out")
        if budget == "auto":
            tokens = BY_LENGTH if topk is None else UNLIMITED
        else:
            tokens = UNLIMITED if budget is None else checks.integer("budget", budget, 1)
        by_token = checks.choice("anchor_type", anchor_type, ANCHORS) in TOKEN_ANCHORS
        options = Options(
            block_size=(128 if by_token else 16) if block_size is None else block_size,
            kv_type=kv_type,
            v_type=v_type,
            key_transform=key_transform,
            anchor_type=anchor_type,
            anchor_num=anchor_num,
            block_selection_mode=block_selection_mode,
            layer_step=layer_step,
            token_step=token_step,
            budget=tokens,
            topk=UNLIMITED if topk is None else topk,
            local_windows_len=128 if local_windows_len is None and tokens == UNLIMITED else local_windows_len,
            dense_layer_num=dense_layer_num,
            preselect_block=preselect_block,
            preselect_block_count=preselect_block_count,
            prefill_chunk_size=prefill_chunk_size,
            max_seq_len=checks.MAX_TOKENS if max_seq_len is None else max_seq_len,
        )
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
        self._use(
            self._session_type(
                Shape.of(config),
                traits,
                options,
                None if threads_num is None else checks.integer("threads_num", threads_num, 1),
                None if device is None else checks.device("device", device),
                attn_sparsity_path if checks.flag("use_attn_sparsity", use_attn_sparsity) else None,
                origin,
            )
        )

    def _use(self, session: Session) -> None:
        self._session = session
        layers = {
            at: _Layer(session, index) for index, at in enumerate(session.attention_layers)
        } | session.states.layers
        super().__init__(layers=[layers[at] if at in layers else StateLayer(1) for at in range(session.model_layers)])

    def __bool__(self) -> bool:
        # Phi-3's generate silently swaps a true cache for its own on crossing its original length. A false one is
        # kept, and the session then either continues correctly or says why it cannot.
        return not self._session.traits.drops_cache

    def __repr__(self) -> str:
        options = self._session.options
        return f"SparseCache(tokens={self._session.seen}, kv_type={options.kv_type}, anchor_type={options.anchor_type})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "SparseCache":
        other = type(self).__new__(type(self))
        other._use(self._session.select(range(len(self._session.pads))))
        return other

    def __copy__(self) -> "SparseCache":
        return self.__deepcopy__({})

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._session.seen

    @property
    def batch_size(self) -> int:
        return len(self._session.pads) or -1

    @property
    def is_initialized(self) -> bool:
        return self._session.seen > 0

    def truncate(self, length: int) -> None:
        """Rewinds to the first `length` tokens, counted as `get_seq_length` does, padding included.

        A hybrid model can rewind only to where a call of several tokens began or ended.
        """
        self._session.truncate(checks.integer("length", length, 0, self._session.seen))
        if not length and self._session.attention is not None:
            self._session.attention.reset_policy()

    def crop(self, tokens_to_remove: int) -> None:
        """transformers' form: minus the number of tokens to remove."""
        count = -checks.integer("tokens_to_remove", tokens_to_remove, -checks.MAX_TOKENS, 0)
        if count and count >= self._session.seen:
            self.reset()
        else:
            self._session.crop(count)

    def reset(self) -> None:
        self.truncate(0)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        rows = torch.arange(len(self._session.pads))
        self.batch_select_indices(rows.repeat_interleave(checks.integer("repeats", repeats, 1)))

    def batch_select_indices(self, indices: torch.Tensor | Sequence[int]) -> None:
        if self._session.seen:
            rows = torch.arange(len(self._session.pads))[torch.as_tensor(indices).cpu()]
            self._use(self._session.select(rows.tolist()))

    def capture(self, model: torch.nn.Module) -> DecodeStep:
        """A function from the next token ids, [batch, 1], to their logits, [batch, vocabulary].

        On a GPU each call replays one CUDA graph, with the CPU's attention in it. On the CPU it calls the model.
        """
        return DecodeStep(model, self)

    def save(self, path: str | os.PathLike[str], *, model: Any = None, token_ids: torch.Tensor | None = None) -> None:
        """Writes the cache to a file. `model` is needed only if the one that filled it has been deleted."""
        saved.save(self._session, path, model, token_ids)

    @classmethod
    def load(cls, path: str | os.PathLike[str], model: Any, **options: Any) -> "SparseCache":
        """The cache that was saved, if `model` made it. `options` replace the constructor's that it had."""
        return saved.load(cls, path, model, options)

    @property
    def token_ids(self) -> torch.Tensor | None:
        """The first tokens, [batch, tokens], if the file that this cache came from named them."""
        return self._session.origin.token_ids

    def stats(self) -> dict[str, int | float]:
        """Bytes held, and tokens attended by decode steps, per KV head. docs/api.md lists the keys."""
        attention, states = self._session.attention, self._session.states
        if attention is not None:
            attention.settle()
        sequences = [row.sequence for row in attention.rows] if attention else []
        attended, available, most, latest = zip((0.0,) * 4, *(sequence.usage() for sequence in sequences), strict=True)
        left_out, pairs = (
            map(sum, zip((0, 0), *(row.pairs for row in attention.rows), strict=True)) if attention else (0, 0)
        )
        own_bytes = sum(sequence.bytes() for sequence in sequences)
        return {
            "tokens": self._session.seen,
            "bytes": attention.store.native.bytes() + own_bytes + states.bytes("cpu") if attention else 0,
            "gpu_bytes": attention.gpu_bytes() + states.bytes("cuda") if attention else 0,
            "tokens_attended": max(latest),
            "max_tokens_attended": max(most),
            "attended_share": sum(attended) / sum(available) if sum(available) else 1.0,
            "prefill_density": 1 - left_out / pairs if pairs else 1.0,
        }
