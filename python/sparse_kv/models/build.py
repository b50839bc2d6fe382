"""Building the engine's model, and choosing the runner for its steps."""

from typing import Any

import torch

from sparse_kv.attention.backend import AttentionBackend
from sparse_kv.models import delta_rule
from sparse_kv.models.fusion import Fusion
from sparse_kv.models.graphs import GraphRunner
from sparse_kv.models.linear_attention import warn_of_missing_kernels
from sparse_kv.models.loader import load_model
from sparse_kv.models.mtp import load_head
from sparse_kv.models.packing import Float32Compute
from sparse_kv.models.passes import apply_passes
from sparse_kv.models.probe import ModelProfile, check_packable
from sparse_kv.models.replay import ReplayRunner
from sparse_kv.models.runner import ModelRunner, replay_obstacle
from sparse_kv.models.spec import ModelSpec


def build_model(
    name: str, config: Any, device: torch.device, dtype: torch.dtype | str | None, *, eager: bool, **loading: Any
) -> tuple[Any, ModelProfile]:
    """Loads a model that takes packed batches, and profiles it. An `eager` one is not fused.

    `config` is transformers', and `loading` holds `load_model`'s keywords.
    """
    spec = ModelSpec.of(config)
    model = load_model(name, config, device, dtype, **loading)
    profile = apply_passes(model, spec, skip=(Float32Compute, Fusion) if eager else (Float32Compute,))
    check_packable(model, spec)
    warn_of_missing_kernels(device, (x for x in model.modules() if not delta_rule.resembles(x)))
    return model, profile


def build_head(
    name: str, config: Any, main: Any, quantization: str | None, short: int, *, eager: bool, dummy: bool
) -> tuple[Any, ModelProfile]:
    """Loads the MTP head of a model from `build_model`, as `load_head` does, and profiles it."""
    head = load_head(name, config, main, quantization, short, dummy=dummy)
    skip = (Float32Compute, Fusion) if eager else (Float32Compute,)
    return head, apply_passes(head, ModelSpec.of(head.config), skip)


def choose_runner(
    model: Any, spec: ModelSpec, backend: AttentionBackend, device: torch.device, *, eager: bool
) -> ModelRunner:
    """Returns the fastest runner that a model from `build_model` allows, or with `eager` the plain one."""
    if eager or replay_obstacle(spec, backend, device):
        return ModelRunner(model, spec, backend, device)
    return (GraphRunner if device.type == "cuda" else ReplayRunner)(model, spec, backend, device)
