"""Finding GGUF files on the hub, their tokenizers, and damage to them."""

import contextlib
import functools
import random
import struct
import tracemalloc
from pathlib import Path

import huggingface_hub
import pytest
import transformers

from commands import run_command
from gguf_files import TEMPLATE, VOCABULARY, write
from sparse_kv.engine.model import Model
from sparse_kv.models.gguf import locate
from sparse_kv.models.gguf.file import GgufFile

LISTING = [
    *("README.md", "mmproj-F16.gguf", "m-BF16.gguf", "m-F16.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf"),
    *("m-UD-IQ1_M.gguf", "m.q4_0.gguf", "m-Q6_K.gguf", "m-Q6_K_L.gguf", "small-Q2_K.gguf", "large-Q2_K.gguf"),
    *("Q8_0/m-Q8_0-00002-of-00002.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
    *("MTP/mtp-m-BF16.gguf", "MTP/mtp-m-Q4_0.gguf"),
]
TEXTS = ["ab cab  ab", "It's 12345 o'clock.\r\n\n\tÉcole é 🦙", "a<|im_end|> b<think>ab"]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A repository with the listing, whose files are downloaded to the test's folder."""
    monkeypatch.setattr(huggingface_hub, "list_repo_files", {"a/b": LISTING, "a/plain": ["config.json"]}.__getitem__)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repository, file: str(tmp_path / file))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    for name in ("_listing", "_download"):
        monkeypatch.setattr(locate, name, functools.cache(getattr(locate, name).__wrapped__))


def test_a_type_chooses_its_files_on_the_hub(hub, tmp_path):
    chosen = {
        "F16": ["m-F16.gguf"],
        "q4_k_m": ["m-Q4_K_M.gguf"],
        "UD-Q4_K_M": ["m-UD-Q4_K_M.gguf"],
        "IQ1_M": ["m-UD-IQ1_M.gguf"],
        "Q4_0": ["m.q4_0.gguf"],
        "Q6_K": ["m-Q6_K.gguf"],
        "small-Q2_K.gguf": ["small-Q2_K.gguf"],
        "Q8_0": ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"],
    }
    for kind, files in chosen.items():
        assert locate.paths_of(f"a/b:{kind}") == [str(tmp_path / file) for file in files]
    write(tmp_path / "m-F16.gguf", kind="F16")
    model = Model("a/b:F16", device="cpu")
    assert (model.config.model_type, model.tokenizer.encode("ab")) == ("qwen3", [256])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("a/b:Q5_K_M", "no GGUF file of the type Q5_K_M.*m-Q4_K_M"),
        ("a/b:Q2_K", "several GGUF files.*: large-Q2_K, small-Q2_K$"),
        ("a/plain:Q2_K", "no model in a GGUF file"),
        ("a/absent:Q2_K", "could not be downloaded"),
    ],
)
def test_a_name_that_chooses_no_one_file_is_refused(hub, name, cause):
    with pytest.raises(OSError, match=cause):
        Model(name)


def test_a_file_in_the_cache_is_found_without_a_listing(hub, tmp_path):
    (folder := tmp_path / "models--a--absent/snapshots/1").mkdir(parents=True)
    (folder / "m-Q2_K.gguf").touch()
    assert locate.paths_of("a/absent:Q2_K") == [str(tmp_path / "m-Q2_K.gguf")]


def test_a_head_is_found_on_the_hub(hub, tmp_path):
    assert locate.head_beside("a/b:Q8_0") == locate.head_beside("a/b:Q4_0") == str(tmp_path / "MTP/mtp-m-Q4_0.gguf")
    assert locate.head_beside("a/b:small-Q2_K") is None


@pytest.mark.parametrize(
    ("model", "head"),
    [
        ("Qwen3.8-27B-Q4_K_M.gguf", "mtp-Qwen3.8-27B-Q4_0.gguf"),
        ("qwen3.8-27b-UD-IQ3_XXS-00002-of-00003.GGUF", "mtp-Qwen3.8-27B-Q4_0.gguf"),
        ("Qwen3.8-27B-Coder.Q6_K.gguf", "mtp-Qwen3.8-27B-Coder-BF16.gguf"),
        ("Qwen3.5-9B-Q8_0.gguf", "MTP/mtp-Qwen3.5-9B-UD-Q5_K_XL.gguf"),
        ("own (1).gguf", "mtp-own (1).gguf"),
        ("Qwen3.8-2B-Q4_0.gguf", None),
        ("owner.gguf", None),
    ],
)
def test_a_head_in_a_models_folder_is_found_by_its_name(model, head, tmp_path):
    (tmp_path / "MTP").mkdir()
    for name in ("27B-BF16.gguf", "27B-Q4_0.gguf", "27B-Q8_0.gguf", "27B-Coder-BF16.gguf", "2B-Q4_0.gguf.part"):
        (tmp_path / f"mtp-Qwen3.8-{name}").touch()
    for name in ("MTP/mtp-Qwen3.5-9B-UD-Q5_K_XL.gguf", "mtp-own (1).gguf", "mtp-own.gguf", model):
        (tmp_path / name).touch()
    assert locate.head_beside(str(tmp_path / model)) == (head and str(tmp_path / head))


def model_with(tmp_path, **metadata):
    keys = {name.replace("__", "."): value for name, value in metadata.items()}
    return Model(write(tmp_path / "a.gguf", metadata=keys), device="cpu")


def assert_same_tokens(ours, theirs):
    for text in TEXTS:
        ids = theirs.encode(text)
        assert ours.encode(text) == ids and ours.decode(ids) == theirs.decode(ids)
        assert ours.decode(ids, skip_special_tokens=True) == theirs.decode(ids, skip_special_tokens=True)


def test_a_byte_level_tokenizer_is_transformers_own(tmp_path):
    vocab = {token: i for i, token in enumerate(VOCABULARY["tokenizer.ggml.tokens"][:261])}
    theirs = transformers.Qwen2Tokenizer(vocab, [("a", "b")], unk_token=None, eos_token="<|im_end|>", pad_token=None)
    theirs.add_tokens(["<think>"])
    ours = model_with(tmp_path).tokenizer
    assert_same_tokens(ours, theirs)
    assert (len(ours), ours.chat_template, ours.eos_token) == (261, TEMPLATE, "<stop>")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("llama-bpe", "It|'s| aB| |123|4|./"),
        ("qwen35", "It|'s| aB| |1|2|3|4|./"),
        ("smollm", "It|'s| aB| |1|2|3|4|./"),
        ("gpt-2", "It|'s| aB| 1234|./"),
        ("gpt-4o", "It's| a|B| |123|4|./"),
        ("tekken", "It|'s| a|B| |1|2|3|4|./"),
    ],
)
def test_a_pre_tokenizer_cuts_words_by_its_name(tmp_path, name, words):
    text, backend = words.replace("|", ""), model_with(tmp_path, tokenizer__ggml__pre=name).tokenizer.backend_tokenizer
    assert [text[slice(*span)] for _, span in backend.pre_tokenizer.pre_tokenize_str(text)] == words.split("|")


@pytest.mark.parametrize("kind", [transformers.LlamaTokenizer, transformers.GemmaTokenizer])
def test_sentencepieces_merges_come_from_its_scores(tmp_path, kind):
    pieces = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -3.0, "ca": -1.0, "▁ab": -4.0}
    tokens = ["<unk>", "<s>", "<|im_end|>", "<think>", *(f"<0x{i:02X}>" for i in range(256)), *pieces]
    theirs = kind(
        vocab={token: i for i, token in enumerate(tokens)},
        merges=[("c", "a"), ("a", "b"), ("▁", "ab")],
        **{"bos_token": "<s>", "eos_token": "<|im_end|>", "pad_token": None, "mask_token": None, "add_bos_token": True},
    )
    theirs.add_tokens([transformers.AddedToken("<think>", normalized=False)])
    own = {"model": "llama", "tokens": tokens, "merges": None, "scores": [0.0] * 260 + list(pieces.values())}
    own |= {"token_type": [2, 3, 3, 4] + [6] * 256 + [1] * 7, "bos_token_id": 1, "eos_token_id": 2}
    own |= {"add_space_prefix": kind is transformers.LlamaTokenizer}
    assert_same_tokens(model_with(tmp_path, **{f"tokenizer.ggml.{k}": v for k, v in own.items()}).tokenizer, theirs)


def test_end_tokens_templates_and_sampling_come_from_the_file(tmp_path):
    assert not model_with(tmp_path).generation_config.do_sample
    sampling = {"general__sampling__temp": 0.6, "general__sampling__top_k": 20}
    model = model_with(tmp_path, **sampling, tokenizer__chat_template__tool_use="tools")
    own = model.generation_config
    assert (own.do_sample, own.temperature, own.top_k, set(model.eos_token_ids)) == (True, 0.6, 20, {258, 259})
    assert model.tokenizer.chat_template == {"default": TEMPLATE, "tool_use": "tools"}
    assert model_with(tmp_path, tokenizer__ggml__model="none").tokenizer is None


@pytest.mark.parametrize("key", ["model", "pre"])
def test_an_unknown_tokenizer_is_refused_by_name(tmp_path, key):
    with pytest.raises(ValueError, match=r"tokenizer.* 'novel'"):
        _ = model_with(tmp_path, **{f"tokenizer.ggml.{key}": "novel"}).tokenizer


def after(data, word, skipped, new):
    at = data.index(word) + len(word) + skipped
    return data[:at] + new + data[at + len(new) :]


HUGE = struct.pack("<Q", 1 << 40)
DAMAGE = {
    "not a GGUF file": lambda x: b"version https://git-lfs.github.com/spec/v1\n",
    "does not start with": lambda x: b"",
    "version 50331648": lambda x: after(x, b"GGUF", 0, struct.pack(">I", 3)),
    "header counts": lambda x: after(x, b"GGUF", 4, HUGE),
    "has 3,000 bytes": lambda x: x[:3000],
    "bytes, and its header describes more": lambda x: x[:-100],
    "too long": lambda x: after(x, b"token_type", 8, HUGE),
    "describes more": lambda x: after(x, b"ggml.tokens", 16, HUGE),
    "tensors for 2,000,000,000 layers": lambda x: after(x, b"block_count", 4, struct.pack("<I", 2 * 10**9)),
    "4 heads of 2,000,000,000": lambda x: after(x, b"key_length", 4, struct.pack("<I", 2 * 10**9)),
    "does not match": lambda x: after(x, b"feed_forward_length", 4, struct.pack("<I", 2 * 10**9)),
    "lacks qwen3.embedding_length": lambda x: x.replace(b"embedding_length", b"embedding_lengtx"),
    "in the unknown type 999": lambda x: after(x, b"output_norm.weight", 12, struct.pack("<I", 999)),
    "out of place": lambda x: after(x, b"output_norm.weight", 16, bytes(8)),
    "out of vocabulary": lambda x: x.replace(b"a b", b"a c"),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_file_gets_one_line(cause, tmp_path, monkeypatch, capsys):
    path, text = Path(write(tmp_path / "a.gguf")), tmp_path / "a.txt"
    path.write_bytes(DAMAGE[cause](path.read_bytes()))
    text.write_text("Some text.")
    code, _, err = run_command(monkeypatch, capsys, "ask", text, "Why?", "--model", path, "--device", "cpu")
    assert (code, err.count("\n")) == (1, 1) and cause in err and str(path) in err, err


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("gpt_oss", "gpt-oss.attention.sliding_window", 10**7),
        ("gpt_oss", "gpt-oss.expert_used_count", 5),
        ("qwen3_5_text", "qwen35.rope.dimension_count", 10**9),
        ("qwen3", "general.sampling.top_p", 7.0),
        ("qwen3", "general.sampling.temp", float("nan")),
    ],
)
def test_a_setting_that_no_tensor_confirms_has_bounds(family, key, value, tmp_path):
    with pytest.raises(OSError, match=f"is damaged: its {key} is"):
        _ = Model(write(tmp_path / "a.gguf", family, metadata={key: value}), device="cpu").generation_config


def test_any_damage_to_a_header_takes_little_memory(tmp_path):
    path = Path(write(tmp_path / "a.gguf"))
    data, draw, refused = path.read_bytes(), random.Random(0), 60
    size = min(tensor.offset for tensor in GgufFile(str(path)).tensors.values())
    tracemalloc.start()
    try:
        for at in draw.sample(range(size), refused):
            with path.open("wb") as file:
                file.write(data[:at] + draw.randbytes(4) + data[at + 4 :])
                file.truncate(1 << 33)  # as large as a model, so that a wrong length may lie within it
            with contextlib.suppress(OSError):
                GgufFile(str(path))
                refused -= 1
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert refused > 20 and peak < 256 << 20
