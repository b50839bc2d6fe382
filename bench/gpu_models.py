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
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.request import urlopen

import torch
import transformers

import harness
from asking import Asker
from harness import K
from server_rig import GRANITE, served
from sparse_kv.engine.engine import Engine
from sparse_kv.engine.model import Model
from sparse_kv.models import packing
from sparse_kv.ops.packed import WEIGHT_FORMATS, PackedWeight

FIELDS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim"
GEMMA_4 = {"num_global_key_value_heads": 2, "attention_k_eq_v": True, "sliding_window": 1024}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "qwen3.5-27b": ("qwen3_5_text", (248320, 5120, 17408, 64, 24, 4, 256), {"linear_num_value_heads": 48}),
    "qwen3.5-0.8b": ("qwen3_5_text", (248320, 1024, 3584, 24, 8, 2, 256), {"linear_num_value_heads": 16}),
    "gemma-4-26b-a4b": (
        "gemma4_text",
        (262144, 2816, 2112, 30, 16, 8, 256),
        GEMMA_4 | GEMMA_EXPERTS | {"hidden_size_per_layer_input": 0},
    ),
    "gpt-oss-20b": ("gpt_oss", (201088, 2880, 2880, 24, 64, 8, 64), {"num_local_experts": 32}),
}
READ = 8 * K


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


def config_of(shape: str) -> Any:
    kind, sizes, more = SHAPES[shape]
    sized = dict(zip(FIELDS.split(), sizes, strict=True))
    return transformers.AutoConfig.for_model(kind, **sized, **more, max_position_embeddings=2 << 20)


def start(args: argparse.Namespace) -> Engine:
    config = config_of(args.shape)
    format = as_published if config.model_type == "gpt_oss" else packing.Packer._format
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(PackedWeight, "of", random_packed),
        mock.patch.object(packing, "source_sums", lambda _: {}),
        mock.patch.object(packing.Packer, "_format", format),
    ):
        if args.config is None:
            return harness.random_engine(config, args.gib, quantize="int4", max_model_len=args.length * K)
        shutil.copy(args.config, Path(folder, "config.json"))
        transformers.AutoTokenizer.from_pretrained(args.tokenizer).save_pretrained(folder)
        card = harness.within_card(args.gib)
        return Engine(Model(folder, quantize="int4", context=args.length * K, load_format="dummy", **card))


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
    report, walk = harness.Report(args.output, f"gpu_models_{args.shape}_{args.length}"), harness.WalkingQueries()
    asker = Asker(engine := start(args), walk.advance)
    plan, dtype, used = engine.plan, str(engine.info.weights.dtype), harness.used_gib
    torch.cuda.reset_peak_memory_stats()
    report.add(what="plan", **vars(plan), gib=used())
    asker.reading_rate(2 * plan.step_tokens)  # which compiles kernels
    report.add(what="prefill from the start", tokens=READ, tokens_per_s=asker.reading_rate(READ), gib=used())
    asker.lengthen(plan.max_model_len - READ - K)
    report.add(what="decode", tokens=len(asker.document), tokens_per_s=1 / asker.token_seconds(100), gib=used())
    report.add(what="prefill at the end", tokens_per_s=asker.reading_rate(plan.step_tokens), gib=used())
    if args.profile:
        report.add(what="ms a token", **asker.kernel_milliseconds())
    if args.config:
        report.add(what="decode, over HTTP", dtype=dtype, tokens_per_s=served_tokens_per_second(asker))


if __name__ == "__main__":
    main()
