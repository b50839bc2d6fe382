"""What the benchmarks share: a random-weight Llama-8B, its peers, timing and reports."""

import collections
import json
import re
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, LlamaConfig

from rig import Rig
from sparse_kv import SparseCache
from sparse_kv.attention.backend import AttentionBackend
from sparse_kv.bench import machine
from sparse_kv.bench.workloads import HEAD_DIM, KV_HEADS, Q_HEADS, median_seconds
from sparse_kv.core.native import cpu
from sparse_kv.engine import worker
from sparse_kv.engine.engine import Engine
from sparse_kv.engine.memory_plan import plan_memory
from sparse_kv.engine.model import Model
from sparse_kv.engine.request import Request
from sparse_kv.gpu.decoder import Decoder
from sparse_kv.models import hook
from sparse_kv.models.loader import load_model
from sparse_kv.models.spec import ModelSpec

LAYERS = 32
K = 1024
# Of a step's random query with the one before. At 128K with no spare memory, it fetches the share of the candidates
# that a real model does: `gpu_decode.py --parts walk` and `real_weights.py --speed` measure the two.
CORRELATION = 0.99
NOISE_VALUES = 1 << 23  # of a walk are drawn at a time, so that it adds little to a step


def llama_8b_config() -> LlamaConfig:
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256, "num_hidden_layers": LAYERS}
    return LlamaConfig(
        **sizes, num_attention_heads=Q_HEADS, num_key_value_heads=KV_HEADS, max_position_embeddings=2 << 20
    )


def llama_8b(quantization: str | None = None) -> Any:
    gpu = torch.device("cuda")
    return load_model("", llama_8b_config(), gpu, torch.bfloat16, quantization=quantization, dummy=True)


def within_card(gib: float = 24) -> dict[str, Any]:
    """The option that keeps an engine within a card of this size."""
    return {"gpu_memory_utilization": gib * 2**30 / torch.cuda.get_device_properties(0).total_memory}


def random_engine(config: Any, gib: float = 24, **options: Any) -> Engine:
    """Starts an engine as `ask` does, with random weights, within a card of this size."""
    own = {"device": "cuda", "dtype": "bfloat16", "load_format": "dummy", "max_num_seqs": 1} | within_card(gib)
    with tempfile.TemporaryDirectory() as folder:
        return Engine(Model(folder, config, **own | options))


def no_spare_memory() -> Any:
    """Has the engines that start inside a `with` block keep only the usual number of hot rows."""
    return mock.patch.object(worker, "plan_memory", lambda *given: replace(plan_memory(*given), gpu_spare_bytes=0))


def used_gib() -> float:
    """The most that torch has held, and all else that the process has on the GPU."""
    free, total = torch.cuda.mem_get_info()
    return (total - free - torch.cuda.memory_reserved() + torch.cuda.max_memory_reserved()) / 2**30


def on_card(gib: float, context_gib: float = 0.5) -> None:
    """Refuses more GPU memory than a card of this size leaves beside the CUDA context."""
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((gib - context_gib) * 2**30 / torch.cuda.mem_get_info()[1])


def kernel_seconds(profile: Any) -> dict[str, float]:
    """The time that each of the longest kernels adds to those that began before it, and the time with none."""
    events = [x for x in profile.events() if x.device_type.name == "CUDA" and "ProfilerStep" not in x.name]
    kernels = sorted((x.time_range.start, x.time_range.end, x.name) for x in events if "Memcpy" not in x.name)
    totals, done = collections.Counter[str](), kernels[0][0]
    for start, end, name in kernels:
        short = re.sub(r"void |\w+::|\(anonymous namespace\)::", "", name)[:44]
        totals.update({short: max(0, end - max(start, done)) / 1e6, "idle": max(0, start - done) / 1e6})
        done = max(done, end)
    return dict(totals.most_common(24))


def use_attention(model: Any, attention: Callable[..., Any] | str) -> None:
    """Sets a model's attention. A function registered under a new name gets no mask."""
    if callable(attention):
        AttentionInterface.register("bench", attention)
    model.config._attn_implementation = "bench" if callable(attention) else attention


def random_rows(*sizes: int, head_dim: int = HEAD_DIM) -> torch.Tensor:
    return torch.randn(*sizes, head_dim, dtype=torch.bfloat16, device="cuda")


def random_ids(count: int) -> torch.Tensor:
    return torch.randint(1000, (1, count), device="cuda")


def write_random(rig: Rig, length: int, device: Any = "cuda", piece: int = 32 * K) -> None:
    """Extends a sequence with random rows, through the path that prefill stores them by."""
    shape, dtype = rig.backend.cache.shape, torch.float32 if str(device) == "cpu" else torch.bfloat16
    while (count := min(piece, length - rig.sequence.length)) > 0:
        for layer in range(shape.layers):
            rows = torch.randn(2, count, shape.kv_heads, shape.head_dim, dtype=dtype, device=device)
            rig.write(layer, rig.sequence.length, *rows)
        rig.sequence.advance(count, rig.sequence.recurrent)
    rig.backend.synchronize()


def rig_of(cache: SparseCache) -> Rig:
    return Rig.of(cache, random_rows(0))


def fill(cache: SparseCache, length: int) -> None:
    write_random(rig_of(cache), length)


def selected(rig: Rig) -> set[tuple[int, int]]:
    """Returns the KV heads and positions that the CPU or the GPU attended at the latest step."""
    return {(head, position) for head, positions in enumerate(rig.selected()) for position in positions}


def fetched(backend: AttentionBackend) -> float:
    """Returns the share of the candidates that were not hot, in the latest layer to decode one sequence."""
    (device,) = backend.devices.values()
    device.synchronize()
    mailbox = device._decoders[1, 1]
    candidates = int(mailbox._step_info[0, cpu.STEP_INFO_FIELDS.index("rescored")])
    return missed_rows(mailbox) / (backend.cache.shape.kv_heads * candidates)


def missed_rows(decoder: Decoder) -> int:
    """Returns the rows, each of one KV head, that crossed the bus for a decoder's latest tokens."""
    return int(decoder._bell.view(torch.int32)[3])


class WalkingQueries:
    """Replaces decode queries by a random walk, since random weights do not select as a real model does.

    It holds for the layers that select, in every model that is loaded later.
    """

    def __init__(self, sequences: int = 1) -> None:
        self.correlation, self._sequences, self._queries = CORRELATION, sequences, torch.empty(0)
        AttentionInterface.register(hook.NAME, self._attend)

    def _attend(self, module: Any, q: torch.Tensor, *rest: Any, **more: Any) -> Any:
        if q.shape[2] <= self._sequences and not more.get("sliding_window"):
            if not len(self._queries):
                sizes = module.config.num_hidden_layers, 1, q.shape[1], self._sequences
                self._queries = random_rows(*sizes, head_dim=q.shape[3])
            q, more["scaling"] = self._queries[module.layer_idx, :, :, : q.shape[2]], None
        return hook.attention(module, q, *rest, **more)

    @torch.inference_mode()
    def advance(self, *_: Any) -> None:
        noise = torch.randn_like(self._queries)
        self._queries.mul_(self.correlation).add_(noise, alpha=(1 - self.correlation**2) ** 0.5)


class WalkingTokens:
    """The same for one sequence's steps of up to so many `tokens`: the walk goes from token to token."""

    def __init__(self, tokens: int, correlation: float = CORRELATION) -> None:
        steps = torch.arange(tokens + 1, device="cuda")
        # Each token's share of the query before the step's first, and of each token's own noise.
        self._shares = (correlation ** (steps[1:, None] - steps).clamp(min=0)).tril(1).bfloat16()
        self._shares[:, 1:] *= (1 - correlation**2) ** 0.5
        self._queries, self._generated, self._noise = torch.empty(0), 0, list[torch.Tensor]()
        AttentionInterface.register(hook.NAME, self._attend)

    def _attend(self, module: Any, q: torch.Tensor, *rest: Any, **more: Any) -> Any:
        if q.shape[2] <= len(self._shares):
            if not len(self._queries):
                sizes = module.config.num_hidden_layers, 1, q.shape[1], len(self._shares)
                self._queries = random_rows(*sizes, head_dim=q.shape[3])
            q, more["scaling"] = self._queries[module.layer_idx, :, :, : q.shape[2]], None
        return hook.attention(module, q, *rest, **more)

    @torch.inference_mode()
    def follow(self, request: Request) -> None:
        """Walks on from the last token that the request has taken. A new request starts a new walk."""
        taken, self._generated = len(request.output) - self._generated, len(request.output)
        if not self._noise:
            size = *self._queries.shape[:3], len(self._shares) + 1
            self._noise += random_rows(
                max(1, NOISE_VALUES // self._queries.numel()), *size, head_dim=self._queries.shape[4]
            )
        sources = self._noise.pop()
        if request.output:
            last = taken if self._generated > 1 else len(request.prompt) - request.cached_tokens
            sources[:, :, :, 0] = self._queries[:, :, :, min(last, len(self._shares)) - 1]
        torch.matmul(self._shares, sources, out=self._queries)


def token_seconds(step: Callable[[torch.Tensor], torch.Tensor], tokens: int = 40) -> float:
    """Measures the median time from one token on the host to the next."""
    token = random_ids(1).cpu()
    return median_seconds(lambda: token.copy_(step(token).argmax(-1, keepdim=True)), tokens)


@torch.inference_mode()
def graphed(model: Any, attention: Callable[..., Any], position: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """Captures one decode step in a CUDA graph, with an attention that keeps its own cache."""
    use_attention(model, attention)
    ids, positions, graph = random_ids(1), torch.tensor([[position]], device="cuda"), torch.cuda.CUDAGraph()
    model(ids, position_ids=positions, use_cache=False)
    with torch.cuda.graph(graph):
        logits = model(ids, position_ids=positions, use_cache=False).logits[:, -1]

    @torch.inference_mode()
    def step(token: torch.Tensor) -> torch.Tensor:
        ids.copy_(token, non_blocking=True)
        graph.replay()
        return logits

    return step


def dense_token_seconds(model: Any, length: int) -> dict[str, Any]:
    """Times the peer: the whole cache in GPU memory, in a graph, with the faster of cuDNN and torch's flash kernel.

    Where all the layers' caches do not fit, layers take turns over as many as do. Each is far larger than the L2 cache.
    """
    torch.cuda.empty_cache()
    shape, room = ModelSpec.of(model.config).shape, int(0.7 * torch.cuda.mem_get_info()[0])
    distinct = min(shape.layers, room // (4 * length * shape.kv_heads * shape.head_dim))
    caches, times = [random_rows(2, 1, shape.kv_heads, length, head_dim=shape.head_dim) for _ in range(distinct)], {}

    def attention(module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any, **__: Any) -> Any:
        keys, values = caches[module.layer_idx % distinct]
        keys[:, :, -1:], values[:, :, -1:] = k, v
        return torch.nn.functional.scaled_dot_product_attention(q, keys, values, enable_gqa=True).transpose(1, 2), None

    for backend in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION):
        with sdpa_kernel(backend):
            times[backend.name] = token_seconds(graphed(model, attention, length), 15)
    caches.clear()
    torch.cuda.empty_cache()
    return {"ms": 1e3 * min(times.values()), "kernel": min(times, key=times.__getitem__), "distinct_layers": distinct}


class Report:
    """Prints each figure as it comes, and keeps a JSON file of them all."""

    def __init__(self, folder: Path, name: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path, self.rows = folder / f"{name}.json", list[dict[str, Any]]()
        print(machine.describe(), file=sys.stderr)

    def add(self, **row: Any) -> dict[str, Any]:
        self.rows.append(row)
        print(
            "  ".join(
                f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}" for key, value in row.items()
            ),
            flush=True,
        )
        self.path.write_text(json.dumps({"machine": machine.describe(), "rows": self.rows}, indent=1))
        return row
