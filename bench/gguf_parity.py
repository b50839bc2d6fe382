"""Logits and tokens from GGUF files, beside llama.cpp's and the original model's.

python bench/gguf_parity.py LLAMA_CPP
python bench/gguf_parity.py LLAMA_CPP --model ibm-granite/granite-4.0-350m --files granite-Q4_K_M.gguf

LLAMA_CPP is a checkout, built with shared libraries. Without --files, its converter writes a tiny model of each family,
and each of its test vocabularies that we can read cuts its test texts. With them, each file is compared with --model.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import unicodedata
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import harness
from server_rig import GRANITE
from sparse_kv.cli.output import quiet_libraries
from sparse_kv.documents.text import filler
from sparse_kv.engine.model import Model, read_config
from sparse_kv.models.gguf.file import GgufFile, UnsupportedError
from sparse_kv.models.gguf.tokenizer import read_tokenizer
from sparse_kv.models.loader import load_model
from sparse_kv.ops.packed import PackedWeight

sys.path.append(str(Path(__file__).parents[1] / "tests/python"))
import gguf_files

# Arguments: a file, the KV cache's type, and the tokens. It writes each token's logits.
PEER = """
#include <cstdio>
#include <cstdlib>
#include "llama.h"
int main(int argc, char** argv) {
  llama_backend_init();
  llama_model* model = llama_model_load_from_file(argv[1], llama_model_default_params());
  if (!model) return 1;
  const int count = argc - 3, width = llama_vocab_n_tokens(llama_model_get_vocab(model));
  llama_context_params how = llama_context_default_params();
  how.n_ctx = how.n_batch = count, how.n_threads = how.n_threads_batch = 1;
  how.type_k = how.type_v = ggml_type(atoi(argv[2])), how.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  llama_context* context = llama_init_from_model(model, how);
  llama_batch batch = llama_batch_init(count, 0, 1);
  for (int& i = batch.n_tokens; i < count; ++i) {
    batch.token[i] = atoi(argv[3 + i]), batch.pos[i] = i;
    batch.seq_id[i][0] = 0, batch.n_seq_id[i] = batch.logits[i] = 1;
  }
  if (!context || llama_decode(context, batch)) return 1;
  for (int i = 0; i < count; ++i) fwrite(llama_get_logits_ith(context, i), sizeof(float), width, stdout);
}
"""
# Makes each file from its folder, in float32 and with no vocabulary. A file's name says whether it takes the MTP head,
# or that alone. It runs apart, since the converter has its own gguf package.
CONVERTER = """
import pathlib, sys
from convert_hf_to_gguf import ModelBase, ModelType, get_model_architecture, get_model_class, gguf
for file in map(pathlib.Path, sys.argv[1:]):
    kind = get_model_class(get_model_architecture(ModelBase.load_hparams(file.parent, False), ModelType.TEXT))
    kind.no_mtp, kind.mtp_only = "mtp" not in file.name, file.name.startswith("mtp-")
    outer = kind(file.parent, gguf.LlamaFileType.ALL_F32, file)
    own = getattr(outer, "impl", outer)
    own.set_vocab = lambda: (own._set_vocab_none(), own.gguf_writer.add_vocab_size(own.hparams["vocab_size"]))
    outer.write()
"""
F32, F16 = 0, 1  # ggml's types
WINDOW = 512
SEPARATOR = "\n__ggml_vocab_test__\n"
# Random runs of these make the texts that the tokenizers must agree on.
PIECES = [
    *("def f(x_1):\n\treturn x[::-1]  # TODO", '{"a": [1.5e-3, null]}', "</div>", "https://a.b/c?d=e", "//", "..."),
    *("你好，世界。", "こんにちは", "한국어", "Привет", "مرحبا", "नमस्ते", "ภาษาไทย", "École", "e\u0301", "ﬁ", "İß"),  # noqa: RUF001
    *("🦙", "👩‍👩‍👧", "🇫🇷", "❤️", "\ufffd", "\0", "\u200b", "\ufeff", "▁", "1", "23", "4567890", "3.14", "²½", "٣٤"),
    *(" ", " ", "  ", " " * 17, "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u3000", "'s", "'LL", "I'm", "camelCase", "the"),
]


def run(*command: Any, **how: Any) -> bytes:
    done = subprocess.run(list(map(str, command)), capture_output=True, check=False, **how)
    if done.returncode:
        sys.exit(done.stderr.decode(errors="replace")[-2000:])
    return done.stdout


def add_checkout(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkout", type=Path, help="llama.cpp's source")
    parser.add_argument("--build", type=Path, help="its build folder, if that is not build/ within it")


def build_peer(source: str, folder: str, args: argparse.Namespace) -> Path:
    """Compiles a program against llama.cpp, into a folder."""
    peer, libraries = Path(folder, "peer"), (args.build or args.checkout / "build") / "bin"
    headers = [f"-I{args.checkout / each}" for each in ("include", "ggml/include")]
    linking = f"-L{libraries}", f"-Wl,-rpath,{libraries.resolve()}", "-lllama"
    run("c++", "-xc++", "-", "-o", peer, *headers, *linking, input=source.encode())
    return peer


def peer_logits(peer: Path, file: Path, ids: list[int], kv_type: int) -> torch.Tensor:
    return torch.tensor(np.frombuffer(run(peer, file, kv_type, *ids), np.float32)).view(len(ids), -1)


@torch.inference_mode()
def logits(model: Any, ids: list[int]) -> torch.Tensor:
    if isinstance(model, str):
        model = load_model(model, read_config(model), torch.device("cpu"), "auto")
    model.set_attn_implementation("eager")
    return model(torch.tensor([ids]), use_cache=False).logits[0]


def compare_families(report: harness.Report, checkout: Path, peer: Path) -> None:
    """Reports the largest differences between logits, as shares of the logits' standard deviation."""
    folders = {family: peer.with_name(family) for family in gguf_files.FAMILIES}
    for family, folder in folders.items():
        gguf_files.stock(family).save_pretrained(folder)
        if family.startswith("granitemoehybrid"):  # its converter knows only the older name
            config = folder / "config.json"
            config.write_text(config.read_text().replace("full_attention", "attention"))
        sizes = {"model": {"vocab": [""] * gguf_files.SIZES["vocab_size"]}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(sizes))  # Gemma's converter counts its tokens
    run(sys.executable, "-c", CONVERTER, *(folder / "a.gguf" for folder in folders.values()), cwd=checkout)
    ids = random.Random(0).choices(range(256), k=64)
    for family, folder in folders.items():
        ours, theirs = logits(str(folder / "a.gguf"), ids), peer_logits(peer, folder / "a.gguf", ids, F32)
        others = {"from_peer": theirs, "from_source": logits(gguf_files.stock(family), ids)}
        report.add(family=family, **{name: float((ours - x).abs().max() / x.std()) for name, x in others.items()})


def compare_vocabularies(report: harness.Report, checkout: Path) -> None:
    """Counts the texts whose tokens differ from those that llama.cpp's tests expect."""
    for inputs in sorted(checkout.glob("models/ggml-vocab-*.gguf.inp")):
        try:
            tokenizer = read_tokenizer(GgufFile(str(inputs.with_suffix(""))))
        except UnsupportedError:
            continue
        texts = inputs.read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
        pairs = zip(texts, inputs.with_suffix(".out").read_text().splitlines(), strict=True)
        wrong = [x for x, ids in pairs if tokenizer.encode(x, add_special_tokens=False) != list(map(int, ids.split()))]
        causes = {"with_a_first_space": sum(x.startswith(" ") for x in wrong)}
        causes["not_in_nfc"] = sum(not unicodedata.is_normalized("NFC", x) for x in wrong)
        report.add(vocabulary=inputs.name.split(".")[0], texts=len(texts), differing=len(wrong), **causes)


def differing_texts(ours: Any, original: Any, count: int) -> int:
    """Counts the texts that two tokenizers encode, or decode again, differently."""
    draw, added = random.Random(0), list(original.get_added_vocab())
    texts = ["".join(draw.choices(PIECES + draw.choices(added, k=4), k=draw.randint(1, 30))) for _ in range(count - 1)]
    pairs = ((text, original.encode(text, verbose=False)) for text in [filler(), *texts])
    return sum(ours.encode(text) != ids or ours.decode(ids) != original.decode(ids) for text, ids in pairs)


def divergence(reference: torch.Tensor, scores: torch.Tensor) -> float:
    """Returns the mean KL divergence between the predictions of two sets of logits."""
    return float((reference.softmax(-1) * (reference.log_softmax(-1) - scores.log_softmax(-1))).sum(-1).mean())


def compare_files(report: harness.Report, args: argparse.Namespace, peer: Path) -> None:
    """Reports KL divergences from the full weights, and from each file's own weights multiplied in float32."""
    tokenizer = Model(args.model, device="cpu").tokenizer
    prose = tokenizer.encode(filler(), verbose=False)
    windows = [prose[i * WINDOW : (i + 1) * WINDOW] for i in range(args.windows)]
    full = [logits(args.model, ids) for ids in windows]
    for file in args.files:
        own = read_tokenizer(GgufFile(str(file)))
        same = {"same_template": own.chat_template == tokenizer.chat_template}
        report.add(file=file.name, texts=args.texts, differing=differing_texts(own, tokenizer, args.texts), **same)
        for ids, reference in zip(windows, full, strict=True):
            scores = {"ours": logits(str(file), ids), "peer": peer_logits(peer, file, ids, F16)}
            with mock.patch.object(PackedWeight, "linear", lambda weight, x: x @ weight.unpack().T):
                exact = logits(str(file), ids)
            row = {name: divergence(reference, x) for name, x in (scores | {"exact": exact}).items()}
            row |= {f"{name}_from_exact": divergence(exact, x) for name, x in scores.items()}
            report.add(file=file.name, **row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_checkout(parser)
    parser.add_argument("--model", default=GRANITE, help="the model that the files were made from")
    parser.add_argument("--files", type=Path, nargs="+")
    parser.add_argument("--windows", type=int, default=2, help=f"of {WINDOW} tokens of prose, for the KL divergence")
    parser.add_argument("--texts", type=int, default=2000, help="for the tokenizers")
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    quiet_libraries()
    report = harness.Report(args.output, "gguf_parity")
    with tempfile.TemporaryDirectory() as folder:
        peer = build_peer(PEER, folder, args)
        if args.files:
            compare_files(report, args, peer)
        else:
            compare_vocabularies(report, args.checkout)
            compare_families(report, args.checkout, peer)


if __name__ == "__main__":
    main()
