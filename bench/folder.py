"""A folder through the commands: gathering it, indexing it, indexing again after edits, and answers beside stock's.

python bench/folder.py FOLDER --include "*.py" --edit FILE -q "Where is the timeout set?"

It works on a copy. With no folder, it only times the gathering of many small files.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness
from server_rig import GRANITE
from sparse_kv.bench.workloads import median_seconds
from sparse_kv.documents.answering import Document
from sparse_kv.documents.model import DocumentModel
from sparse_kv.documents.sources import Selection, gather
from sparse_kv.evaluation.quiz import ANSWER_TOKENS, Quiz, take_quiz_stock


def gathering(report: harness.Report, folder: Path, count: int) -> None:
    for number in range(count):
        (path := folder / f"{number % 50}/{number}.py").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"def f{number}(x):\n    return x + {number}\n" * 10)
    (folder / ".gitignore").write_text("*.log\nbuild/\n/dist\n")
    report.add(what="gathering", files=count, seconds=median_seconds(lambda: gather(Selection([str(folder)])), 3))


def indexing(report: harness.Report, args: argparse.Namespace, scratch: Path) -> None:
    folder, saved = shutil.copytree(args.folder, scratch / args.folder.name), str(scratch / "index.skv")

    def command(*arguments: str) -> subprocess.CompletedProcess[str]:
        line = [sys.executable, "-m", "sparse_kv", *arguments]
        return subprocess.run(line, capture_output=True, text=True, check=True)

    def index(what: str) -> None:
        start, patterns = time.perf_counter(), [f"--include={pattern}" for pattern in args.include]
        said = command("index", str(folder), *patterns, "-o", saved, "--model", args.model).stderr
        estimate, (tokens, read) = (
            re.findall(r"in about (\S+)\.", said),
            re.findall(r"(\S+) tokens in .*; (\S+)", said)[0],
        )
        report.add(what=what, seconds=time.perf_counter() - start, tokens=tokens, read=read, estimate=estimate)

    index("first")
    index("unchanged")
    for what in ("an edit", "a second edit") if args.edit else ():
        (folder / args.edit).write_text(f"# {what}\n{(folder / args.edit).read_text()}")
        index(what)
    if args.question:
        answers = json.loads(
            command("ask", saved, *args.question, f"--max-new-tokens={ANSWER_TOKENS}", "--json").stdout
        )
        model = DocumentModel(args.model)
        (document := Document(model, model.engine(answers["document_tokens"] + 1))).load(saved)
        stock = take_quiz_stock(document, Quiz(document.ids, dict.fromkeys(args.question, "")), lambda _: None)
        for ours, theirs in zip(answers["answers"], stock.answers, strict=True):
            report.add(
                question=theirs.question, same=ours["answer"] == theirs.text, ours=ours["answer"], stock=theirs.text
            )
        report.add(what="stock transformers", reading_seconds=stock.reading_seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--include", action="append", default=[])
    parser.add_argument("--edit", help="a Python file in the folder")
    parser.add_argument("--question", "-q", action="append")
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    report = harness.Report(args.output, "folder")
    with tempfile.TemporaryDirectory() as scratch:
        for count in (1000, 10_000):
            gathering(report, Path(scratch, str(count)), count)
        if args.folder:
            indexing(report, args, Path(scratch))
