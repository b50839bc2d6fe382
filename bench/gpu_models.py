"""Other models' shapes on a GPU, with random 4-bit weights, through the engine at the commands' settings.

python bench/gpu_models.py qwen3.5-27b --gib 16 --length 256
python bench/gpu_models.py qwen3.5-27b --length 1024
python bench/gpu_models.py qwen3.5-27b --config config.json    # the published config, as `serve` starts it

The cache is filled with random rows, and the queries of its full layers follow a random walk, as in gpu_decode.py.
Memory is what the driver counts, with the CUDA context.
"""

import argparse
import json
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.request import urlopen

import torch
import transformers
from transformers import AttentionInterface

import harness
from asking import Asker
from harness import CORRELATION, K
from server_rig import GRANITE, served
from sparse_kv import SamplingParams
from sparse_kv.core.defaults import SPECULATIVE_TOKENS
from sparse_kv.documents.model import Model, engine_fields
from sparse_kv.adapters.config import Config
from sparse_kv.engine.engine import Engine
from sparse_kv.models import hook, packing
from sparse_kv.ops.packed import WEIGHT_FORMATS, PackedWeight

FIELDS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim"
GEMMA_4 = {"num_global_key_value_heads": 2, "attention_k_eq_v": True, "sliding_window": 1024}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "qwen3.5-27b": ("qwen3_5_text", (248320, 5120, 17408, 64, 24, 4, 256), {"linear_num_value_heads": 48}),
    "gemma-4-26b-a4b": (
        "gemma4_text",
        (262144, 2816, 2112, 30, 16, 8, 256),
        GEMMA_4 | GEMMA_EXPERTS | {"hidden_size_per_layer_input": 0},
    ),
    "gpt-oss-20b": ("gpt_oss", (201088, 2880, 2880, 24, 64, 8, 64), {"num_local_experts": 32}),
}
READ = 8 * K
LATER_KERNELS_GIB = 0.1  # the driver loads a kernel at its first launch, outside torch's limit


def random_packed(
    weight: torch.Tensor, format: str, dtype: torch.dtype, device: torch.device, transposed: bool = False
) -> PackedWeight:
    """Stands in for PackedWeight.of, which would take minutes. The codes are random, and the scales all alike."""
    *rows, columns = (weight.mT if transposed else weight).shape
    traits = WEIGHT_FORMATS[format]
    groups = torch.randint(256, (*rows, columns // traits.block, traits.bytes), dtype=torch.uint8, device=weight.device)
    groups[..., 0], groups[..., 1] = 0, 0x0C if format == "Q8_0" else 0x1C  # 2^-12 and 2^-8
    if format == "Q4_0":  # code 0 has no opposite, and would give every row a mean
        groups[..., 2:] |= (groups[..., 2:] & 15 == 0).byte() * 8 + (groups[..., 2:] < 16).byte() * 128
    return PackedWeight.of_rows(groups.flatten(-2).to(device), format, columns, dtype, device, transposed)


def as_published(self: Any, module: Any, name: str, weight: torch.Tensor) -> str | None:
    """gpt-oss has its experts in MXFP4, and all else in bfloat16."""
    return "MXFP4" if name in packing.EXPERT_WEIGHTS else None


class Walk:
    """Replaces the queries of the layers that select, in one-token steps."""

    def __init__(self) -> None:
        self._queries: dict[int, torch.Tensor] = {}
        AttentionInterface.register(hook.NAME, self._attend)

    def _attend(self, module: Any, q: torch.Tensor, *rest: Any, **more: Any) -> Any:
        if q.shape[2] == 1 and not more.get("sliding_window"):
            if module.layer_idx not in self._queries:
                self._queries[module.layer_idx] = torch.randn_like(q)
            q, more["scaling"] = self._queries[module.layer_idx], None
        return hook.attention(module, q, *rest, **more)

    @torch.inference_mode()
    def advance(self, _: Any) -> None:
        own = [*self._queries.values()]
        torch._foreach_mul_(own, CORRELATION)
        torch._foreach_add_(own, list(torch.randn_like(torch.stack(own))), alpha=(1 - CORRELATION**2) ** 0.5)


def start(args: argparse.Namespace) -> Engine:
    kind, sizes, more = SHAPES[args.shape]
    sized = dict(zip(FIELDS.split(), sizes, strict=True))
    config = transformers.AutoConfig.for_model(kind, **sized, **more, max_position_embeddings=2 << 20)
    fields = engine_fields(device="cuda", dtype="bfloat16", quantize="int4", speculative_tokens=SPECULATIVE_TOKENS)
    tokens = args.length * K
    fields |= {"max_model_len": tokens, "max_num_seqs": 1, "num_kvcache_blocks": (tokens + 3 * READ) // 256}
    fields["gpu_memory_utilization"] = harness.within_card(args.gib)["gpu_memory_utilization"]
    format = as_published if kind == "gpt_oss" else packing.Packer._format
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(PackedWeight, "of", random_packed),
        mock.patch.object(packing, "source_sums", lambda _: {}),
        mock.patch.object(packing.Packer, "_format", format),
    ):
        if args.config is None:
            return Engine(Config(folder, hf_config=config, load_format="dummy", **fields))
        shutil.copy(args.config, Path(folder, "config.json"))
        transformers.AutoTokenizer.from_pretrained(args.tokenizer).save_pretrained(folder)
        model = Model(folder, quantize="int4", context=tokens, speculative_tokens=SPECULATIVE_TOKENS)
        return model.shared_engine(load_format="dummy", gpu_memory_utilization=fields["gpu_memory_utilization"])


def completion_seconds(url: str, prompt: list[int], count: int) -> float:
    """The client. Its answer is sampled, so that no draft of it is accepted."""
    body, begin = json.dumps({"prompt": prompt, "max_tokens": count, "ignore_eos": True}), time.perf_counter()
    with urlopen(f"{url}/v1/completions", body.encode()) as response:
        assert json.load(response)["usage"]["completion_tokens"] == count
    return time.perf_counter() - begin


def served_tokens_per_second(asker: Asker, count: int = 200) -> float:
    """Measures decoding as a client sees it, from a long answer less a short one. It closes the engine."""
    engine, step, prompt = asker.engine, asker.engine.step, [*asker.document.tolist(), 1, 2]
    with (
        mock.patch.object(engine, "step", lambda **how: (asker.before_step(None), step(**how))[1]),
        served(lambda: engine) as (_, call),
    ):
        _, short, long = (call(completion_seconds, prompt, tokens) for tokens in (10, 10, 10 + count))
    return count / (long - short)


def used_gib() -> float:
    """The most that torch has held, and all else that the process has on the GPU."""
    free, total = torch.cuda.mem_get_info()
    return (total - free - torch.cuda.memory_reserved() + torch.cuda.max_memory_reserved()) / 2**30


def kernel_milliseconds(asker: Asker, count: int) -> dict[str, float]:
    """What each kernel adds to a decode step."""
    engine = asker.engine
    engine.add(
        request := engine.new_request(
            [*asker.document.tolist(), 1, 2], SamplingParams(temperature=0, max_tokens=99, ignore_eos=True)
        )
    )
    request.drafter = None
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CUDA],
        schedule=torch.profiler.schedule(wait=15, warmup=2, active=count, repeat=1),
    ) as profile:
        for _ in range(count + 17):
            asker.before_step(request)
            engine.step()
            profile.step()
    return {name: 1e3 * seconds / count for name, seconds in harness.kernel_seconds(profile).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--length", type=int, default=128, help="in units of 1,024")
    parser.add_argument("--gib", type=int, default=24, help="the card's memory")
    parser.add_argument("--config", type=Path, help="the shape's published config.json, to serve in its place")
    parser.add_argument("--tokenizer", default=GRANITE, help="any, for --config")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    report, walk = harness.Report(args.output, f"gpu_models_{args.shape}_{args.length}"), Walk()
    asker = Asker(engine := start(args), walk.advance)
    worker = engine.executor.worker
    harness.on_card(args.gib, used_gib() - torch.cuda.max_memory_reserved() / 2**30 + LATER_KERNELS_GIB)
    chunk = engine.config.max_num_batched_tokens
    torch.cuda.reset_peak_memory_stats()
    report.add(
        low_memory=worker.cache.options.low_memory,
        chunk=chunk,
        head=getattr(worker.model.lm_head.weight, "format", None),
        gib=used_gib(),
    )

    def read(tokens: int) -> float:
        return tokens / sum(asker.ask(asker.random.integers(1000, 100_000, tokens), 1).step_seconds)

    read(2 * chunk)  # which compiles kernels
    report.add(what="prefill from the start", tokens=READ, tokens_per_s=read(READ), gib=used_gib())
    asker.lengthen(args.length * K - READ - K)
    seconds = statistics.median(asker.ask([1] * 8, 100, ignore_eos=True).step_seconds)
    report.add(what="decode", tokens=len(asker.document), tokens_per_s=1 / seconds, gib=used_gib())
    report.add(what="prefill at the end", tokens_per_s=read(chunk), gib=used_gib())
    if args.profile:
        report.add(what="ms a token", **kernel_milliseconds(asker, 20))
    if args.config:
        report.add(
            what="decode, over HTTP", dtype=str(worker.model.dtype), tokens_per_s=served_tokens_per_second(asker)
        )


if __name__ == "__main__":
    main()
