"""Saving and loading, beside copying the same file, and beside reading the document again."""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import torch

import harness
from rig import Rig
from sparse_kv import DynamicScaledDotProductAttention, SparseCache
from sparse_kv.core.defaults import DEFAULT_MODEL
from sparse_kv.documents.model import Model
from sparse_kv.documents.text import filler
from sparse_kv.models.forward import CHUNKS, last_logits

LLAMA_8B = SimpleNamespace(num_hidden_layers=32, num_attention_heads=32, num_key_value_heads=8, hidden_size=4096)
CHUNK = 1024


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def against_copying(folder: Path, tokens: int, rounds: int, report: harness.Report) -> None:
    """Times saving and loading beside copying the file, with and without a sync. Reads come from the page cache."""

    def operator() -> DynamicScaledDotProductAttention:
        return DynamicScaledDotProductAttention(
            tokens, 128, LLAMA_8B, "cpu", 128, 8, os.cpu_count() or 1, "SKETCH", "Q8_0"
        )

    source, rows = operator(), torch.randn(CHUNK, 8, 128)
    for layer in range(LLAMA_8B.num_hidden_layers):
        for past in range(0, tokens, CHUNK):
            Rig(source._backend, source._sequences[0]).write(layer, past, rows, rows)
    source.calc_anchor(tokens)
    path, copy = folder / "cache.skv", folder / "copy.skv"
    times: dict[str, list[float]] = {"save": [], "copy": [], "copy and sync": [], "load": []}
    for _ in range(rounds):
        times["save"].append(seconds(lambda: source.save(path, tokens)))
        with path.open("rb") as file:
            while file.read(1 << 24):
                pass
        times["copy"].append(seconds(lambda: shutil.copyfile(path, copy)))
        times["copy and sync"].append(times["copy"][-1] + seconds(lambda: sync(copy)))
        target = operator()
        times["load"].append(seconds(lambda target=target: target.load(path, tokens)))
        size = path.stat().st_size
        del target
        copy.unlink()
        path.unlink()
    medians = {name: statistics.median(each) for name, each in times.items()}
    for name, median in medians.items():
        report.add(
            setting=f"{size / 1e9:.2f} GB: {name}",
            seconds=median,
            speed_over_copy=medians["copy"] / median,
            speed_over_synced_copy=medians["copy and sync"] / median,
        )


def against_reading(folder: Path, tokens: int, rounds: int, report: harness.Report) -> None:
    model, path = Model(DEFAULT_MODEL, "cpu"), folder / "document.skv"
    ids, cache, weights = model.chat.document(filler())[:tokens], SparseCache(model.config), model.weights
    chunks = model.tensor(ids).split(CHUNKS["cpu"], 1)
    reading = seconds(lambda: [last_logits(weights, cache, chunk) for chunk in chunks])
    saving = seconds(lambda: cache.save(path))
    loading = statistics.median(seconds(lambda: SparseCache.load(path, weights)) for _ in range(rounds))
    token = model.tensor(ids[:1])
    same = torch.equal(*(last_logits(weights, each, token) for each in (cache, SparseCache.load(path, weights))))
    report.add(
        setting=f"SmolLM2, {len(ids)} tokens, {path.stat().st_size / 1e6:.0f} MB",
        reading_s=reading,
        saving_s=saving,
        loading_s=loading,
        times_faster=reading / loading,
        same_logits=same,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["copying", "reading"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output", type=Path, default=Path("build/bench"), help="its disk is the one measured")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.output) as folder:
        if args.only != "reading":
            against_copying(Path(folder), 14 * CHUNK, args.rounds, harness.Report(args.output, "saving_copy"))
        if args.only != "copying":
            against_reading(Path(folder), 7500, args.rounds, harness.Report(args.output, "saving_read"))


if __name__ == "__main__":
    main()
