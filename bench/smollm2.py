"""Reading, decoding and recall on a real model, beside stock transformers with the same threads."""

import argparse
from pathlib import Path

import harness
from sparse_kv.core.defaults import DEFAULT_MODEL
from sparse_kv.documents.answering import Document
from sparse_kv.documents.model import DocumentModel
from sparse_kv.evaluation.quiz import make_quiz, take_quiz, take_quiz_stock
from sparse_kv.evaluation.tasks import NEEDLES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=7500)
    parser.add_argument("--seed", type=int, default=0, help="for the facts")
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    model, report = DocumentModel(DEFAULT_MODEL, device="cpu"), harness.Report(args.output, "smollm2")
    quiz = make_quiz(model, args.length, len(NEEDLES), args.seed)
    document = Document(model, model.engine(args.length + 100))
    ours, stock = (take(document, quiz, lambda _: None) for take in (take_quiz, take_quiz_stock))
    for name, outcome in {"transformers": stock, "sparse_kv": ours}.items():
        report.add(
            setting=name,
            reading_s=outcome.reading_seconds,
            reading_over_stock=outcome.reading_seconds / stock.reading_seconds,
            tokens_per_s=outcome.tokens_per_second,
            times_stock=outcome.tokens_per_second / stock.tokens_per_second,
            attended=outcome.attended_share,
            recalled=f"{outcome.recalled} of {len(NEEDLES)}",
        )


if __name__ == "__main__":
    main()
