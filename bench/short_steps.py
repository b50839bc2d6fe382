"""Questions and speculation, through the engine at the commands' settings with --extend-tokens 128.

python bench/short_steps.py --saved novel.skv    # on a CPU, with a file from `sparse-kv index`
python bench/short_steps.py                      # on a GPU, with a random-weight Llama-8B and random rows

Random weights do not select or quote as a real model does. So on a GPU the queries follow a random walk from token to
token, which starts anew for each question, and the answer is forced to quote the context.
"""

import argparse
import contextlib
import itertools
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import harness
from asking import Asker
from harness import K
from sparse_kv.attention.batch import Mode
from sparse_kv.core.defaults import EXTEND_TOKENS
from sparse_kv.core.native import cpu
from sparse_kv.documents.index import Index
from sparse_kv.documents.model import DocumentModel
from sparse_kv.engine import worker
from sparse_kv.engine.drafter import PromptLookup
from sparse_kv.engine.engine import Engine
from sparse_kv.engine.sampler import Sample, sample
from sparse_kv.gpu.decoder import Decoder

PARTS = ["questions", "speculation", "sweep"]
QUESTION_TOKENS = 32
FIND = 'Copy the passage that begins "{}" word for word.'
REPEAT = "Repeat this passage word for word:\n\n{}"


def questions(report: harness.Report, asker: Asker) -> None:
    first, *later = (asker.first_token_seconds(QUESTION_TOKENS) for _ in range(4))
    on_gpu = asker.engine.model.device.type == "cuda"
    before = asker.sent_bytes() if on_gpu else 0
    ours, dense = statistics.median(later), min(asker.first_token_seconds(QUESTION_TOKENS, Mode.PREFILL) for _ in "ab")
    row = {"tokens": len(asker.document), "first_s": first, "later_s": ours, "dense_s": dense}
    more = {"dense_bus_gb": (asker.sent_bytes() - before) / 2e9, "gib": harness.used_gib()} if on_gpu else {}
    report.add(part="questions", **row, times_dense=dense / ours, **more)
    if on_gpu:
        report.add(part="questions", tokens=len(asker.document), sparse_bus_gb=fetched_bytes(asker) / 1e9)


def fetched_bytes(asker: Asker) -> float:
    """Estimates what a sparse question brings across the bus, from each layer's last group of tokens."""
    store, step, rows = asker.engine.info.cache.store, Decoder.step, list[float]()

    def counted(decoder: Decoder, *given: Any) -> torch.Tensor:
        out = step(decoder, *given)
        if len(out) == QUESTION_TOKENS:
            torch.cuda.synchronize()
            rows.append(harness.missed_rows(decoder) * len(out) / decoder._size)
        return out

    with mock.patch.object(Decoder, "step", counted):
        asker.first_token_seconds(QUESTION_TOKENS)
    return sum(rows) * cpu.block_bytes(store.layout) / (store.options.block_size * store.shape.kv_heads)


def sweep(report: harness.Report, asker: Asker, sizes: list[int], repeats: int) -> None:
    for size in sizes:
        ours, dense = (
            min(asker.first_token_seconds(size, x) for _ in range(repeats)) for x in (Mode.EXTEND, Mode.PREFILL)
        )
        report.add(part="sweep", tokens=len(asker.document), new=size, extend_s=ours, dense_s=dense, ratio=dense / ours)


def speculation(report: harness.Report, asker: Asker, case: str, question: Any, count: int, turns: int) -> None:
    """Times an answer with drafts and without, in turns."""
    plain, drafted = zip(*([asker.ask(question, count, x) for x in (False, True)] for _ in range(turns)), strict=True)
    without, ours = (statistics.median(x.tokens_per_second for x in each) for each in (plain, drafted))
    report.add(
        part="speculation",
        case=case,
        tokens=len(asker.document),
        answer=len(drafted[0].token_ids),
        same=plain[0].token_ids == drafted[0].token_ids,
        tokens_per_step=(len(drafted[0].token_ids) - 1) / drafted[0].steps,
        plain_per_s=without,
        drafted_per_s=ours,
        ratio=ours / without,
    )


def misleading_matches() -> Any:
    """Has every search, once it is done, find a place that does not go on as the answer does."""
    search = PromptLookup._longest_match
    return mock.patch.object(PromptLookup, "_longest_match", lambda self: (search(self), 1000)[1])


def on_cpu(report: harness.Report, args: argparse.Namespace) -> None:
    index = Index.of(args.saved)
    model = DocumentModel(index.model, device="cpu", kv_type=index.kv_type, extend_tokens=EXTEND_TOKENS)
    asker = Asker(model.engine(index.tokens + K))
    asker.document = asker.engine.load_prefix(args.saved)
    if "questions" in args.parts:
        questions(report, asker)
    if "speculation" in args.parts:
        decode = model.chat.tokenizer.decode
        for at in args.quote_at:
            passage = asker.document[at : at + args.answer].tolist()
            requests = {
                "repeating": REPEAT.format(decode(passage)),
                "finding": FIND.format(decode(passage[:12]).strip()),
            }
            for case, request in requests.items():
                # Without the passage's first tokens as a lead, a small model may only comment.
                question = model.chat.question(request) + passage[:4]
                speculation(report, asker, f"{case} the passage at token {at}", question, args.answer, 1)
        with misleading_matches():
            speculation(report, asker, "nothing accepted", question, args.answer, 2)
    if "sweep" in args.parts:
        sweep(report, asker, args.sizes, 1)


@contextlib.contextmanager
def forced(engine: Engine, answer: list[int]) -> Iterator[None]:
    """Samples as usual, and then replaces the tokens by this answer's."""

    def replaced(logits: torch.Tensor, metadata: Any) -> list[Sample]:
        (request,) = engine.scheduler.running.values()
        return [
            Sample(token) for token, _ in zip(answer[len(request.output) :], sample(logits, metadata), strict=False)
        ]

    with mock.patch.object(worker, "sample", replaced):
        yield


def gpu_asker(longest: int, correlation: float) -> Asker:
    walk, options = harness.WalkingTokens(EXTEND_TOKENS, correlation), {"extend_tokens": EXTEND_TOKENS}
    return Asker(
        harness.random_engine(harness.llama_8b_config(), max_model_len=longest + 2 * K, **options), walk.follow
    )


def on_gpu(report: harness.Report, args: argparse.Namespace) -> None:
    asker = gpu_asker(max(args.lengths) * K, args.correlation)
    for length in sorted(args.lengths):
        asker.lengthen(length * K)
        torch.cuda.reset_peak_memory_stats()
        if "questions" in args.parts:
            questions(report, asker)
        if "speculation" in args.parts and length == min(args.lengths):
            quotes = (asker.document[at : at + args.quote].tolist() for at in itertools.count(K, 2 * K))
            answer = list(itertools.islice(itertools.chain.from_iterable(quotes), args.answer))
            with forced(asker.engine, answer):
                speculation(report, asker, f"quotes of {args.quote} tokens", [1] * 8, args.answer, 2)
            with forced(asker.engine, list(range(10, 10 + args.answer))), misleading_matches():
                speculation(report, asker, "nothing accepted", [1] * 8, args.answer, 2)
        if "sweep" in args.parts:
            sweep(report, asker, [x for x in args.sizes if x <= EXTEND_TOKENS or length == max(args.lengths)], 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--saved", help="a file from `sparse-kv index`, for the CPU")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 512, 1024], help="on a GPU, in units of 1,024")
    parser.add_argument("--sizes", type=int, nargs="+", default=[8, 64, 128, 256], help="of the sweep's questions")
    parser.add_argument("--answer", type=int, default=200, help="the most tokens of an answer")
    parser.add_argument("--quote", type=int, default=100, help="on a GPU, the tokens of each forced quotation")
    parser.add_argument(
        "--quote-at", type=int, nargs="+", default=[5000, 15000, 25000], help="on a CPU, where to quote"
    )
    parser.add_argument(
        "--correlation", type=float, default=harness.CORRELATION, help="of a token's queries with the last one's"
    )
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    (on_cpu if args.saved else on_gpu)(harness.Report(args.output, "short_steps"), args)


if __name__ == "__main__":
    main()
