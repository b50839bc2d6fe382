"""Dense decode attention on the CPU in torch and in llama.cpp, each in its fastest form."""

import ctypes
from collections.abc import Callable
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch

from sparse_kv.bench.workloads import HEAD_DIM, KV_HEADS, Q_HEADS, Timing, layers_for, median_seconds, token_bytes

GGML_TYPES = {"FP32": 0, "FP16": 1, "Q4_0": 2, "Q8_0": 8, "BF16": 30}
DISTINCT_TOKENS = 512


def torch_dense(tokens: int) -> Timing:
    """Times torch's attention in its fastest dtype, with the query group folded into the length."""
    timings = []
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        k = torch.randn(2, 1, KV_HEADS, DISTINCT_TOKENS, HEAD_DIM, dtype=dtype).repeat(
            1, 1, 1, tokens // DISTINCT_TOKENS, 1
        )
        layers = [k.clone() for _ in range(layers_for(k.nbytes))]
        q = torch.randn(1, KV_HEADS, Q_HEADS // KV_HEADS, HEAD_DIM, dtype=dtype)

        def work(q: torch.Tensor = q, layers: list[torch.Tensor] = layers) -> None:
            for keys, values in layers:
                torch.nn.functional.scaled_dot_product_attention(q, keys, values)

        timings.append(
            Timing(f"torch {str(dtype).removeprefix('torch.')}", median_seconds(work, 3) / len(layers), k.nbytes)
        )
    return min(timings, key=lambda timing: timing.seconds)


class _Parameters(ctypes.Structure):
    """ggml's ggml_init_params."""

    _fields_ = (("bytes", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


class LlamaCpp:
    """Times llama.cpp's attention operators on a cache in its own layout, which spares hours of prefill."""

    def __init__(self, folder: Path) -> None:
        for name in ("libggml-base.so", "libggml-cpu.so"):
            if not (folder / name).exists():
                raise ValueError(f"llama-cpp is '{folder}', which has no {name}; give the lib folder of a shared build")
            self._library = ctypes.CDLL(str(folder / name))  # the second reaches the first's functions too
        self._call("cpu_init")

    @property
    def vectors(self) -> str:
        """The vector unit that the library was built for. A build for none is no fair peer."""
        names = [name for name in ("avx512", "avx2", "neon") if getattr(self._library, f"ggml_cpu_has_{name}")()]
        return names[0] if names else "no vector unit"

    def dense(self, kv_type: str, tokens: int, threads: int) -> Timing:
        """Times the faster of flash and plain attention. The plain form needs values that are not quantized."""
        forms = (self._flash,) if kv_type.startswith("Q") else (self._flash, self._plain)
        seconds = min(self._seconds(form, kv_type, tokens, threads) for form in forms)
        return Timing(f"llama.cpp {kv_type}", seconds, tokens * token_bytes(kv_type))

    def _seconds(self, form: Callable[..., c_void_p], kv_type: str, tokens: int, threads: int) -> float:
        size = int(tokens * token_bytes(kv_type))
        layers = layers_for(size)
        context = self._call("init", _Parameters(layers * (size + 12 * Q_HEADS * tokens) + (64 << 20), None, False))
        if not context:
            raise MemoryError(f"llama.cpp could not allocate {layers * size >> 20} MiB")
        try:
            graph, q = self._call("new_graph", context), self._random(context, "FP32", HEAD_DIM, 1, Q_HEADS)
            for _ in range(layers):
                self._call("build_forward_expand", graph, form(context, q, kv_type, tokens))
            return median_seconds(lambda: self._call("graph_compute_with_ctx", context, graph, threads), 1) / layers
        finally:
            self._call("free", context)

    def _flash(self, context: c_void_p, q: c_void_p, kv_type: str, tokens: int) -> c_void_p:
        k, v = (self._by_token(context, kv_type, tokens) for _ in range(2))
        return self._call("flash_attn_ext", context, q, k, v, None, c_float(HEAD_DIM**-0.5), c_float(0), c_float(0))

    def _plain(self, context: c_void_p, q: c_void_p, kv_type: str, tokens: int) -> c_void_p:
        scores = self._call("mul_mat", context, self._by_token(context, kv_type, tokens), q)
        weights = self._call("soft_max_ext", context, scores, None, c_float(HEAD_DIM**-0.5), c_float(0))
        return self._call("mul_mat", context, self._random(context, kv_type, tokens, HEAD_DIM, KV_HEADS), weights)

    def _by_token(self, context: c_void_p, kv_type: str, tokens: int) -> c_void_p:
        return self._call("permute", context, self._random(context, kv_type, HEAD_DIM, KV_HEADS, tokens), 0, 2, 1, 3)

    def _random(self, context: c_void_p, kv_type: str, *sizes: int) -> c_void_p:
        tensor = self._call("new_tensor_3d", context, c_int(GGML_TYPES[kv_type]), *map(c_int64, sizes))
        address, size = self._call("get_data", tensor).value or 0, self._call("nbytes", tensor).value or 0
        rows = torch.randn(min(sizes[0] * sizes[1] * sizes[2] // HEAD_DIM, KV_HEADS * DISTINCT_TOKENS), HEAD_DIM)
        counts = map(c_int64, (0, *rows.shape))
        done = (
            self._call(
                "quantize_chunk", GGML_TYPES[kv_type], c_void_p(rows.data_ptr()), c_void_p(address), *counts, None
            ).value
            or size
        )
        for offset in range(done, size, done):
            ctypes.memmove(address + offset, address, min(done, size - offset))
        return tensor

    def _call(self, name: str, *arguments: Any) -> c_void_p:
        """Calls a ggml function. Every result that is used is a pointer or a size."""
        function = getattr(self._library, f"ggml_{name}")
        function.restype = c_void_p
        return c_void_p(function(*arguments))
