"""A gated delta rule in one native call, for any number of tokens: csrc/base/delta_rule.h."""

from collections.abc import Mapping
from typing import Any

import torch

from sparse_kv.core import native
from sparse_kv.core.native import cpu
from sparse_kv.ops.fused import shared_format

Tensor = torch.Tensor
INPUT_PROJECTIONS = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
PARTS = {*INPUT_PROJECTIONS, "out_proj", "conv1d", "norm"}
STATES = ("conv.0", "recurrent.0")


def resembles(mixer: Any) -> bool:
    """Returns whether a module has the parts of such a layer. Only a trial can show that it computes the same."""
    if not (mixer._modules.keys() >= PARTS and mixer._parameters.keys() >= {"A_log", "dt_bias"}):
        return False
    return (
        type(mixer.conv1d) is torch.nn.Conv1d and mixer.conv1d.bias is None and hasattr(mixer.norm, "variance_epsilon")
    )


def run(mixer: Any, hidden: Tensor, state: Mapping[str, Tensor], kept: Mapping[str, Tensor] | None) -> Tensor | None:
    """Runs [batch, tokens, width] through a layer, and updates its state in place. None if the kernels cannot.

    `kept` gets the state after each token but the last, [tokens - 1, batch, ...], so it is empty for one token. It is
    None for a prompt, which a GPU spreads over more threads.
    """
    if state.keys() != set(STATES):
        return None
    conv, recurrent = (state[name] for name in STATES)
    weights = mixer.conv1d.weight, mixer.A_log, mixer.dt_bias, mixer.norm.weight
    formats = shared_format(hidden, conv, *weights), shared_format(recurrent)
    (batch, tokens, _), (_, channels, width), (_, heads, key_dim, value_dim) = hidden.shape, conv.shape, recurrent.shape
    fits = max(key_dim, value_dim) <= cpu.MAX_DELTA_DIM and weights[0].shape[2] == width <= cpu.MAX_CONV_WIDTH
    if None in formats or not fits or not all(x.is_contiguous() for x in (conv, recurrent, *weights)):
        return None
    inputs = [mixer._modules[name](hidden).flatten(0, 1) for name in INPUT_PROJECTIONS]
    if any(x.dtype != hidden.dtype or x.stride(1) != 1 for x in inputs):
        return None
    copies = [] if kept is None else [(kept if tokens > 1 else state)[name] for name in STATES]
    convolved, out = hidden.new_empty(batch * tokens, channels), hidden.new_empty(batch, tokens, heads * value_dim)
    sizes = batch, tokens, (channels - heads * value_dim) // (2 * key_dim), heads, key_dim, value_dim, width
    rows = [(x.data_ptr(), x.stride(0)) for x in (*inputs, *copies)] + [(0, 0)] * (len(STATES) - len(copies))
    addresses = [x.data_ptr() for x in (*weights, conv, recurrent, convolved, out)]
    native.launch("delta_rule", hidden, formats, sizes, mixer.norm.variance_epsilon, rows, addresses)
    del inputs, convolved
    return mixer.out_proj(out)  # type: ignore[no-any-return]
