"""Policies by name."""

import enum
from collections.abc import Callable
from typing import Any

from sparse_kv.core import checks
from sparse_kv.policies.base import FullAttentionPolicy, SparsePolicy
from sparse_kv.policies.metadata import BlockMetadataManager
from sparse_kv.policies.minference import MInferencePolicy
from sparse_kv.policies.quest import QuestConfig, QuestPolicy
from sparse_kv.policies.sketch import SketchPolicy
from sparse_kv.policies.sketch_prefill import SketchPrefillPolicy
from sparse_kv.policies.xattention import XAttentionPolicy


class SparsePolicyType(enum.Enum):
    """The policies that can be chosen by name."""

    FULL = enum.auto()
    QUEST = enum.auto()
    MINFERENCE = enum.auto()
    XATTN = enum.auto()
    SKETCH = enum.auto()
    SKETCH_PREFILL = enum.auto()


def _quest(metadata_manager: BlockMetadataManager | None = None, **fields: Any) -> QuestPolicy:
    return QuestPolicy(QuestConfig(**fields), metadata_manager)


MAKERS: dict[SparsePolicyType, Callable[..., SparsePolicy]] = {
    SparsePolicyType.FULL: FullAttentionPolicy,
    SparsePolicyType.QUEST: _quest,
    SparsePolicyType.MINFERENCE: MInferencePolicy,
    SparsePolicyType.XATTN: XAttentionPolicy,
    SparsePolicyType.SKETCH: SketchPolicy,
    SparsePolicyType.SKETCH_PREFILL: SketchPrefillPolicy,
}
# By their names in the commands.
PREFILLS = {
    "SKETCH": SparsePolicyType.SKETCH_PREFILL,
    "MINFERENCE": SparsePolicyType.MINFERENCE,
    "XATTN": SparsePolicyType.XATTN,
}


def create_sparse_policy(policy_type: SparsePolicyType | str, **kwargs: Any) -> SparsePolicy:
    """Makes a policy from its type or the type's name. `kwargs` are its own arguments, or its config's fields."""
    if not isinstance(policy_type, SparsePolicyType):
        policy_type = SparsePolicyType[checks.choice("policy_type", policy_type, SparsePolicyType.__members__)]
    return MAKERS[policy_type](**kwargs)
