"""The tokenizer, chat template and generation defaults in a GGUF file's metadata."""

from typing import Any, NamedTuple

import transformers
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2_WORDS
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN35_WORDS
from transformers.tokenization_utils_base import generate_merges

from sparse_kv.models.gguf.file import GgufFile

SPACE = "▁"  # as SentencePiece writes it
SPECIAL_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file often names one end token, where its model has several. These end a turn in any vocabulary that has them.
ENDS = {
    *("<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"),  # Llama 3
    *("<|endoftext|>", "<|im_end|>"),  # Qwen
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),  # Gemma
    *("<|return|>", "<|call|>"),  # gpt-oss
}
# By transformers' name: the file's, and the largest sound value.
SAMPLING = {"temperature": ("temp", 100), "top_k": ("top_k", 1 << 24), "top_p": ("top_p", 1), "min_p": ("min_p", 1)}

_SUFFIX, _LEAD, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LLAMA3_WORDS = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(suffix: str, digits: str) -> str:
    words = rf"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class Splitting(NamedTuple):
    """How a byte-level vocabulary cuts text into words. A file has only a name for it."""

    words: str | None = None  # None is GPT-2's pattern
    lone_digits: bool = False
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges say
    composes: bool = False  # text is normalized to NFC
    adds_bos: bool = False  # where the file does not say


SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2": Splitting(),
        "refact smollm starcoder": Splitting(lone_digits=True),
        "dbrx": Splitting(LLAMA3_WORDS),
        "smaug-bpe": Splitting(LLAMA3_WORDS, whole_words=True),
        "llama-bpe llama-v3 llama3 lfm2": Splitting(LLAMA3_WORDS, whole_words=True, adds_bos=True),
        "qwen2 deepseek-r1-qwen": Splitting(QWEN2_WORDS, composes=True),
        "qwen35": Splitting(QWEN35_WORDS, composes=True),
        "tekken pixtral": Splitting(_cased_words("", ""), whole_words=True, adds_bos=True),
        "gpt-4o": Splitting(_cased_words(f"{_SUFFIX}?", "{1,3}"), whole_words=True),
    }.items()
    for name in names.split()
}


def read_tokenizer(file: GgufFile) -> Any:
    """Returns a file's tokenizer with its chat template, or None if it has no vocabulary."""
    if (kind := file.get("tokenizer.ggml.model", str, "none")) in ("none", "no_vocab"):
        return None
    if kind not in ("gpt2", "llama", "gemma4"):
        raise file.refusal(f"has a tokenizer of the kind {kind!r:.80}")
    with file.parsing():
        tokens, types = _vocabulary(file)
        ids = {name: file.get(f"tokenizer.ggml.{key}_token_id", int, -1) for name, key in SPECIAL_TOKENS.items()}
        named = {name: tokens[i] for name, i in ids.items() if 0 <= i < len(tokens)}
        if kind == "gpt2":
            splitting = _splitting(file)
            inner, adds_bos = _byte_level(file, tokens, splitting), splitting.adds_bos
        else:
            tokens = [token.replace(" ", SPACE) for token in tokens]
            inner, adds_bos = _sentencepiece(file, tokens, types, named.get("unk_token")), True
        inner.add_tokens(
            [
                AddedToken(token, special=own != TokenType.USER_DEFINED, normalized=not token.strip(SPACE))
                for token, own in zip(tokens, types, strict=True)
                if own in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
            ]
        )
        if file.get("tokenizer.ggml.add_bos_token", bool, adds_bos) and "bos_token" in named:
            bos = {"id": "bos", "ids": [ids["bos_token"]], "tokens": [named["bos_token"]]}
            inner.post_processor = processors.TemplateProcessing("bos $A", "bos $A bos $B", [bos])
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=inner, chat_template=_chat_template(file), clean_up_tokenization_spaces=False, **named
        )


def read_generation_config(file: GgufFile) -> Any:
    """Returns a file's end tokens and sampling defaults. One that has no such defaults decodes greedily."""
    with file.parsing():
        ends = [file.get(f"tokenizer.ggml.{name}_token_id", int, -1) for name in ("eos", "eot", "eom")]
        if "tokenizer.ggml.tokens" in file.metadata:
            tokens, types = _vocabulary(file)
            ends += [i for i, token in enumerate(tokens) if token in ENDS and types[i] != TokenType.NORMAL]
            if max(ends) >= len(tokens):
                raise file.damage(f"its end token {max(ends)} is not in its vocabulary")
        given = {name: _sampling_default(file, *each) for name, each in SAMPLING.items()}
        samples = given["temperature"] != 0 and any(value is not None for value in given.values())
        return transformers.GenerationConfig(
            eos_token_id=[token for token in dict.fromkeys(ends) if token >= 0] or None,
            repetition_penalty=_sampling_default(file, "penalty_repeat", 100) or None,
            **({"do_sample": True, **given} if samples else {}),
        )


def _sampling_default(file: GgufFile, key: str, most: int) -> float | None:
    value: float | None = file.get(f"general.sampling.{key}", int if key == "top_k" else int | float, None)
    if value is not None and not (-1 if key == "top_k" else 0) <= value <= most:
        raise file.damage(f"its general.sampling.{key} is {value}")
    return value


def _vocabulary(file: GgufFile) -> tuple[list[str], list[int]]:
    """Returns the tokens and their types, less those that only pad the vocabulary to the embeddings' size."""
    tokens = file.get("tokenizer.ggml.tokens", list)
    types = file.get("tokenizer.ggml.token_type", list, [TokenType.NORMAL] * len(tokens))
    if len(types) != (count := len(tokens)):
        raise file.damage(f"it has {len(types):,} token types for {count:,} tokens")
    while count and tokens[count - 1] == f"[PAD{count - 1}]":
        count -= 1
    return tokens[:count], types[:count]


def _splitting(file: GgufFile) -> Splitting:
    if (name := file.get("tokenizer.ggml.pre", str, "default")) not in SPLITTINGS:
        remedy = "use a newer file, or the model that it was made from"
        raise file.refusal(f"has the pre-tokenizer {name!r:.80}", remedy)
    return SPLITTINGS[name]


def _ids(tokens: list[str]) -> dict[str, int]:
    return {token: i for i, token in enumerate(tokens)}


def _merges(file: GgufFile) -> list[Any]:
    return [tuple(merge.split(" ")) for merge in file.get("tokenizer.ggml.merges", list)]


def _byte_level(file: GgufFile, tokens: list[str], splitting: Splitting) -> Tokenizer:
    inner = Tokenizer(BPE(_ids(tokens), _merges(file), ignore_merges=splitting.whole_words))
    steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] if splitting.lone_digits else []
    if splitting.words:
        steps.append(pre_tokenizers.Split(Regex(splitting.words), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splitting.words))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    if splitting.composes:
        inner.normalizer = normalizers.NFC()
    return inner


def _sentencepiece(file: GgufFile, tokens: list[str], types: list[int], unknown: str | None) -> Tokenizer:
    if "tokenizer.ggml.merges" in file.metadata:
        merges = _merges(file)
    else:  # the pair whose joined piece has the best score merges first, and among equals the earliest piece
        scores = file.get("tokenizer.ggml.scores", list)
        ranks: Any = {token: (scores[i], -i) for i, token in enumerate(tokens) if types[i] == TokenType.NORMAL}
        merges = generate_merges(_ids(tokens), ranks)
    inner = Tokenizer(BPE(_ids(tokens), merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if file.get("tokenizer.ggml.add_space_prefix", bool, True):
        inner.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "first", split=False)
        steps.append(decoders.Strip(" ", left=1))
    else:
        inner.normalizer = normalizers.Replace(" ", SPACE)
    inner.decoder = decoders.Sequence(steps)
    return inner


def _chat_template(file: GgufFile) -> str | dict[str, str] | None:
    key = "tokenizer.chat_template"
    named = {each.removeprefix(f"{key}."): file.get(each, str) for each in file.metadata if each.startswith(f"{key}.")}
    default: str | None = file.get(key, str, None)
    return named | {"default": default} if named and default else default
