"""The encoder gives the tokenizer's own tokens, keeps escaped markers as text, and tokenizes a long text once."""

import functools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from chat.families import CORPUS, new_processor, tokenizer_of
from sparse_kv.chat import tokens
from sparse_kv.chat.request import ChatRequest
from sparse_kv.chat.tokens import Encoder

PIECES = [*CORPUS.split(" "), " ", "\n", "\r\n", "e\u0301", "😀", "<|im_end|>", "<think>", "<b>", "<", "|im_end|>"]
RUNS = st.builds(lambda piece, count: piece * count, st.sampled_from(PIECES), st.sampled_from([1, 1, 1, 2, 7, 90]))
TEXTS = st.lists(RUNS, max_size=80).map("".join)


@functools.cache
def tokenizer_and_encoder(kind):
    """Byte-level, or in SentencePiece's manner: no split into words, a space put first, and markers that strip."""
    if kind == "bytes":
        return tokenizer_of("hermes"), Encoder(tokenizer_of("hermes"))
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    backend.normalizer = tokenizers.normalizers.NFC()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=150, special_tokens=["<unk>", "<s>"], show_progress=False)
    backend.train_from_iterator([CORPUS + "<|_>"], trainer)
    backend.add_special_tokens([tokenizers.AddedToken("<|im_end|>", rstrip=True)])
    backend.add_tokens(["<think>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="<|im_end|>")
    return tokenizer, Encoder(tokenizer)


def prose(words, seed=0):
    return " ".join(random.Random(seed).choices(CORPUS.split(), k=words))


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@given(shared=TEXTS, endings=st.lists(TEXTS, min_size=2, max_size=2))
def test_chunks_give_the_tokens_of_the_whole(kind, shared, endings):
    tokenizer, encoder = tokenizer_and_encoder(kind)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokens, "CHUNK", 50)
        patch.setattr(tokens, "CONTEXT", 40)
        for text in (shared + ending for ending in endings):
            assert encoder.encode(text).tolist() == tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@given(text=TEXTS)
def test_escaped_text_has_the_tokens_of_a_tokenizer_without_markers(kind, text):
    tokenizer, encoder = tokenizer_and_encoder(kind)
    plain = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    plain.add_special_tokens(["<think>"])
    plain.encode_special_tokens = True
    assert encoder.encode(encoder.escape(text)).tolist() == plain.encode(text, add_special_tokens=False).ids


def test_a_new_question_after_a_long_text_tokenizes_only_the_end(monkeypatch):
    processor, document, lengths = new_processor(tokenizer_of("hermes")), prose(40_000), []
    processor.prepare(ChatRequest([{"role": "user", "content": document + " Who?"}]))
    tokenize = Encoder._tokenize
    monkeypatch.setattr(Encoder, "_tokenize", lambda *args: lengths.append(len(args[1])) or tokenize(*args))
    messages = [{"role": "user", "content": document + " Where, and why?"}]
    expected = tokenizer_of("hermes").apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert processor.prepare(ChatRequest(messages)).token_ids.tolist() == expected
    assert 0 < sum(lengths) < 2 * tokens.CHUNK < len(document) / 10


def test_threads_share_a_cache_that_stays_within_its_bytes():
    tokenizer, texts = tokenizer_of("hermes"), [prose(6000, seed % 4) for seed in range(12)]
    encoder = Encoder(tokenizer, cache_bytes=150_000)
    with ThreadPoolExecutor(4) as pool:
        assert [ids.tolist() for ids in pool.map(encoder.encode, texts)] == tokenizer(texts)["input_ids"]
    assert 75_000 < encoder.cached_bytes <= 150_000


@pytest.mark.parametrize("unit", ["word ", "a"])
def test_a_text_far_past_the_context_is_refused_before_it_is_all_tokenized(unit):
    processor = new_processor(tokenizer_of("hermes"), max_tokens=512)
    with pytest.raises(ValueError) as refusal:
        processor.prepare(ChatRequest([{"role": "user", "content": unit * 1_000_000}]))
    assert refusal.value.limit == 512 < refusal.value.prompt_tokens < 10_000


def test_half_a_character_becomes_the_replacement_character():
    tokenizer, encoder = tokenizer_and_encoder("bytes")
    assert tokenizer.decode(encoder.encode("a\ud83d")) == "a\ufffd"


@pytest.mark.parametrize("text", ["fox", "<s>fox"])
def test_a_raw_prompt_has_one_bos(text):
    tokenizer, _ = tokenizer_and_encoder("pieces")
    ids = new_processor(tokenizer).encode(text).tolist()
    assert ids[0] == tokenizer.bos_token_id not in ids[1:]
