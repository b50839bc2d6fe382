"""Reading and forging saved files from docs/format.md alone, and the models that tests save."""

import json
import struct

import safetensors
import tokenizers
import torch
import transformers
import xxhash

from models import twins

TYPES = {torch.int64: "I64", torch.float32: "F32", torch.int32: "I32", torch.float16: "F16", torch.bfloat16: "BF16"}
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n<think>{% endif %}"
)


def contents(path):
    """The metadata and the tensors, through the safetensors library."""
    with safetensors.safe_open(path, "pt") as file:
        names = [name for name in file.offset_keys() if name != "checksums"]
        metadata = file.metadata()
        return metadata | {"cache": json.loads(metadata["cache"])}, {
            name: file.get_tensor(name).clone() for name in names
        }


def forge(path, metadata, tensors, change_header=None):
    """A file with right checksums, whatever it holds."""
    data = {name: x.contiguous().view(torch.uint8).numpy().tobytes() for name, x in tensors.items() if x.numel()}
    header, end = {"__metadata__": metadata | {"cache": json.dumps(metadata["cache"])}}, 0
    for name, x in [*((name, tensors[name]) for name in data), ("checksums", torch.zeros(len(data) + 1, 8).byte())]:
        offsets = [end, end := end + x.nbytes]
        header[name] = {"dtype": TYPES.get(x.dtype, "U8"), "shape": list(x.shape), "data_offsets": offsets}
    if change_header:
        change_header(header)
    text = json.dumps(header).encode()
    parts = [struct.pack("<Q", len(text)) + text, *data.values()]
    path.write_bytes(b"".join([*parts, *map(xxhash.xxh3_64_digest, parts)]))
    return path


def pattern(*shape, seed=0):
    """Values within [-1, 1) that are the same on every release of torch, unlike its random ones."""
    i = torch.arange(torch.Size(shape).numel()) + 7919 * seed
    return ((i * i % 65521 * 48271 + i * 69621) % 65521 % 256 / 128 - 1).view(shape)


def fixed_twins():
    sizes = {"hidden_size": 64, "head_dim": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    models = twins("llama", intermediate_size=32, **sizes)
    for model in models:
        for seed, (_, weight) in enumerate(sorted(model.named_parameters())):
            weight.data = pattern(*weight.shape, seed=seed) / 8 + (weight.dim() == 1)
    return models


def byte_tokenizer():
    """259 tokens: the bytes, two special markers, and one that is not special."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<turn>", "<end>"])
    backend.add_tokens(["<think>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=TEMPLATE)


def save_byte_models(folder, families, positions):
    """Saves a small model of each family, with the byte tokenizer, in a folder of that name."""
    for family in families:
        torch.manual_seed(0)
        _, model = twins(family, vocab_size=259, hidden_size=64, max_position_embeddings=positions)
        model.save_pretrained(folder / family)
        byte_tokenizer().save_pretrained(folder / family)
