"""The changes that sparse_kv makes to a transformers model, in the order in which it makes them."""

import contextlib
from collections.abc import Collection
from typing import Any

from sparse_kv.models.fusion import Fusion
from sparse_kv.models.hook import SparseAttention
from sparse_kv.models.linear_attention import ReferenceKernels
from sparse_kv.models.packed_recurrence import PackedRecurrence
from sparse_kv.models.packing import Float32Compute
from sparse_kv.models.patch import Pass
from sparse_kv.models.probe import ModelProfile, probe
from sparse_kv.models.spec import ModelSpec

# Fusion tests its kernels in the final dtype, and would skip the modules whose `forward` the last pass replaces.
PASSES: tuple[type[Pass], ...] = (SparseAttention, ReferenceKernels, Float32Compute, Fusion, PackedRecurrence)


def apply_passes(model: Any, spec: ModelSpec, skip: Collection[type[Pass]] = ()) -> ModelProfile:
    """Applies each pass that the model needs, and then probes the model. If that fails, every pass is undone."""
    with contextlib.ExitStack() as on_failure:
        for each in (kind(model, spec) for kind in PASSES if kind not in skip):
            if each.applies():
                on_failure.callback(each.undo)
                each.apply()
        profile = probe(model, spec)
        on_failure.pop_all()
    return profile
