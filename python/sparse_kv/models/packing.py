"""Packing a model's matrices, as they load or afterwards: kept in 16 bits on a CPU, or quantized."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from sparse_kv.cache.io.identity import source_sums
from sparse_kv.core.checks import CPU
from sparse_kv.core.memory import trim_heap
from sparse_kv.core.options import FORMAT_OF, QUANTIZATIONS
from sparse_kv.models import mapped
from sparse_kv.models.embeddings import move_to_host
from sparse_kv.models.patch import Pass
from sparse_kv.ops.packed import UNPACKED_VALUES, WEIGHT_FORMATS, PackedWeight

logger = logging.getLogger("sparse_kv")

# Smaller matrices, such as routers and gates, save nothing and decide much.
MIN_ROWS = 64
HEADS = ("lm_head", "embed_out")
EXPERT_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")
# Below this many parameters, int4 changes answers so much that it gets a warning. docs/quality.md has the figures.
INT4_POOR_BELOW = 7e9


class Packer:
    """Decides the format of each of a model's weights, and packs them."""

    def __init__(self, stored: torch.dtype, dtype: torch.dtype, device: torch.device, quantization: str | None) -> None:
        """`stored` is the checkpoint's dtype, and `dtype` the one to compute in."""
        self._stored, self._dtype, self._device, self._quantization = stored, dtype, device, quantization
        self._heads: set[torch.nn.Module] = set()

    def _format(self, module: torch.nn.Module, name: str, weight: torch.Tensor) -> str | None:
        if not is_packable(module, name, weight):
            return None
        if self._quantization is None:
            return FORMAT_OF[self._stored]
        if isinstance(module, torch.nn.Embedding) or module in self._heads:
            return "Q8_0"  # every logit would feel four bits
        return QUANTIZATIONS[self._quantization]

    def _pack(self, module: torch.nn.Module, weight: torch.Tensor, format: str) -> PackedWeight:
        packed = PackedWeight.of(weight, format, self._dtype, self._device, is_transposed(module))
        packed._is_hf_initialized = True  # type: ignore[attr-defined]
        if self._quantization is not None or packed.transposed:
            packed.source_sums = source_sums(weight)
        return packed

    @contextlib.contextmanager
    def loading(self, tied: bool) -> Iterator[None]:
        """Packs each weight as transformers loads it on this thread, to the CPU, so the full model is never held.

        `tied` says that the output head has the embeddings' weights.
        """
        thread = threading.get_ident()

        def hook(module: torch.nn.Module, name: str, weight: Any) -> Any:
            if threading.get_ident() != thread or type(weight) is not torch.nn.Parameter:
                return None
            if (format := self._format(module, name, weight)) is None:
                return None
            if weight.is_meta:  # in the checkpoint's dtype it arrives as a view of the file, and not as a copy
                return None if weight.dtype == self._stored else torch.nn.Parameter(weight.to(self._stored))
            if not getattr(weight, "_is_hf_initialized", False):
                return None
            packed = self._pack(module, weight, format)
            if isinstance(module, torch.nn.Embedding) and not tied:  # at once, or the rest might not fit
                move_to_host(packed)
            if self._quantization is not None:
                mapped.release(weight)
                trim_heap()
            return packed

        def find_head(parent: torch.nn.Module, name: str, module: torch.nn.Module) -> None:
            if name in HEADS:
                self._heads.add(module)

        with register_module_module_registration_hook(find_head), register_module_parameter_registration_hook(hook):
            yield

    def finish(self, model: Any) -> None:
        """Packs the weights that are left, and moves all else to the device."""
        done: dict[int, tuple[Any, Any]] = {}  # so that tied weights stay one
        for module in model.modules():
            for name, weight in list(module._parameters.items()):
                if weight is None or isinstance(weight, PackedWeight):
                    continue
                if id(weight) not in done and (format := self._format(module, name, weight)) is not None:
                    done[id(weight)] = (weight, self._pack(module, weight, format))
                if id(weight) in done:
                    module._parameters[name] = done[id(weight)][1]
                else:
                    weight.data = weight.data.to(self._device, self._widened(weight))
            for name, buffer in module.named_buffers(recurse=False):
                module._buffers[name] = buffer.to(self._device, self._widened(buffer))
        choose_experts(model)

    def _widened(self, x: torch.Tensor) -> torch.dtype:
        return self._dtype if x.dtype == self._stored != torch.float32 else x.dtype


class Float32Compute(Pass):
    """Has a 16-bit model on a CPU compute in float32, which is many times faster. Its matrices stay in 16 bits."""

    def applies(self) -> bool:
        weights = [x for x in self.model.parameters() if x.is_floating_point()]
        return self.model.dtype.itemsize == 2 and all(type(x) is torch.nn.Parameter and x.is_cpu for x in weights)

    def apply(self) -> None:
        model, on_undo = self.model, self._on_undo.callback
        on_undo(model.set_experts_implementation, model.get_experts_implementation())
        for module in model.modules():
            on_undo(module._parameters.update, dict(module._parameters))
            on_undo(module._buffers.update, dict(module._buffers))
        for weight in model.parameters():
            on_undo(setattr, weight, "data", weight.data)
        Packer(model.dtype, torch.float32, model.device, None).finish(model)


def warn_if_small(model: Any) -> None:
    """Warns if a model that has been quantized to int4 is too small for that."""
    if (count := sum(x.numel() for x in model.parameters())) < INT4_POOR_BELOW:
        logger.warning(
            "int4 changes the answers of a model as small as this one (%.1f billion parameters). Prefer int8, or "
            "check with sparse-kv eval --quantize int4.",
            count / 1e9,
        )


def choose_experts(model: Any) -> None:
    """Has packed experts on a CPU run one by one. transformers' other implementations would unpack them all."""
    if any(x.dim() == 3 and x.is_cpu for x in model.parameters() if isinstance(x, PackedWeight)):
        model.set_experts_implementation("eager")


def is_packable(module: torch.nn.Module, name: str, weight: torch.Tensor) -> bool:
    """Returns whether a module's parameter is a matrix, or a stack of experts, that is worth packing."""
    matrix = name == "weight" and (type(module) is torch.nn.Linear or isinstance(module, torch.nn.Embedding))
    if not (matrix or (name in EXPERT_WEIGHTS and weight.dim() == 3)):
        return False
    rows, columns = (weight.mT if is_transposed(module) else weight).shape[-2:]
    return columns % WEIGHT_FORMATS["Q8_0"].block == 0 and rows >= MIN_ROWS


def is_transposed(module: torch.nn.Module) -> bool:
    """Returns whether a module holds its experts as [experts, inputs, outputs]."""
    return getattr(module, "is_transposed", False) is True


def active_weights(model: Any) -> list[tuple[torch.Tensor, float]]:
    """Returns the decoder's weights, less its embedding tables and head, each with the share that a token uses."""
    text, head = model.config.get_text_config(decoder=True), model.get_output_embeddings()
    chosen = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None)
    return [
        (weight, chosen / len(weight) if chosen and name in EXPERT_WEIGHTS and weight.dim() == 3 else 1)
        for module in model.get_decoder().modules()
        if module is not head and not isinstance(module, torch.nn.Embedding)
        for name, weight in module.named_parameters(recurse=False)
    ]


def head_saving(model: Any) -> int:
    """Returns the bytes that `shrink_head` would free."""
    head, table = (getattr(x, "weight", None) for x in (model.get_output_embeddings(), model.get_input_embeddings()))
    return head.numel() // 2 if isinstance(head, PackedWeight) and head.format == "Q8_0" and head is not table else 0


def shrink_head(model: Any) -> None:
    """Packs an output head again, in four bits. It goes through the host, since the GPU has no room for both."""
    weights = model.get_output_embeddings()._parameters
    head = weights.pop("weight")
    slabs = head.stored.split(max(1, UNPACKED_VALUES // head.shape[1]))
    parts = [PackedWeight.of(head.unpack(rows), "Q4_0", head.dtype, CPU).stored for rows in slabs]
    how = head.shape[1], head.dtype, head.device
    del head, slabs
    weights["weight"] = PackedWeight.of_rows(torch.cat(parts), "Q4_0", *how)
