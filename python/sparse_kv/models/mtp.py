"""The multi-token prediction (MTP) head of the Qwen3.5 family, as a transformers model of one layer.

It takes a token and the main model's hidden state at the token before, and predicts the token after. Its own hidden
state stands in for the main model's to predict further.
"""

import copy
from typing import Any

import torch

from sparse_kv.models import checkpoints, completeness
from sparse_kv.models.gguf.file import GgufFile
from sparse_kv.models.gguf.locate import head_beside, is_gguf
from sparse_kv.models.gguf.weights import MtpWeights
from sparse_kv.models.hook import NAME
from sparse_kv.models.loader import auto_class
from sparse_kv.models.packing import Packer, choose_experts
from sparse_kv.models.quantization import Quantization

FAMILIES = ("qwen3_5_text", "qwen3_5_moe_text")
# The beginnings of the names of a head's weights here, and in a checkpoint.
STORED_NAMES = {
    "model.embed_tokens.eh_proj.": "mtp.fc.",
    "model.embed_tokens.enorm.": "mtp.pre_fc_norm_embedding.",
    "model.embed_tokens.hnorm.": "mtp.pre_fc_norm_hidden.",
    "model.": "mtp.",
}


class HiddenStates:
    """Carries a pass's hidden states out of a model, or into one. A short pass's lie where a CUDA graph finds them."""

    def __init__(self, model: Any, short: int) -> None:
        width = model.get_decoder().config.hidden_size
        self._short = self._long = torch.zeros(short, width, dtype=model.dtype, device=model.device)

    def put(self, states: torch.Tensor) -> None:
        """Takes [tokens, width]."""
        if len(states) <= len(self._short):
            self._short[: len(states)] = states
        else:
            self._long = states

    def take(self, tokens: int) -> torch.Tensor:
        """Returns the latest states, which are those of so many tokens. The next pass may overwrite them."""
        states, self._long = self._short[:tokens] if tokens <= len(self._short) else self._long, self._short
        return states

    def follow(self, model: Any) -> "HiddenStates":
        """Takes the final hidden states of each of a model's passes from now on."""
        model.get_decoder().norm.register_forward_hook(lambda _, __, out: self.put(out.detach().flatten(0, 1)))
        return self


class MtpInput(torch.nn.Module):
    """Takes the place of the embeddings: it joins each token's with the hidden state before it, from `previous`."""

    embeddings: Any
    previous: HiddenStates

    def __init__(self, config: Any, norm: type) -> None:
        super().__init__()
        self.enorm, self.hnorm = (norm(config.hidden_size, config.rms_norm_eps) for _ in range(2))
        self.eh_proj = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)

    @property
    def num_embeddings(self) -> int:
        return int(self.embeddings.num_embeddings)

    def forward(self, token_ids: torch.Tensor) -> Any:
        embedded = self.embeddings(token_ids)
        hidden = self.previous.take(token_ids.numel()).view_as(embedded)
        return self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(hidden)], -1))


def has_head(name: str, config: Any, *, dummy: bool) -> bool:
    """Returns whether a model's files have a head. Fine-tunes often drop it, and keep its field in the config."""
    if (text := config.get_text_config(decoder=True)).model_type not in FAMILIES:
        return False
    if dummy:
        return bool(getattr(text, "mtp_num_hidden_layers", 0))
    if is_gguf(name):
        return _gguf_with_head(name, text.num_hidden_layers) is not None
    return any(key.removeprefix("model.").startswith("mtp.fc.") for key in checkpoints.tensors(name))


def load_head(name: str, config: Any, main: Any, quantization: str | None, short: int, *, dummy: bool) -> Any:
    """Loads a model's head, which shares the embeddings and the output head of `main`.

    Its passes of up to `short` tokens can be captured in CUDA graphs.
    """
    with torch.device(main.device if dummy else "meta"):
        head = _without_vocabulary(config)
    if dummy:
        head.to(main.dtype)
    elif is_gguf(name):
        layer = config.get_text_config(decoder=True).num_hidden_layers
        file = _gguf_with_head(name, layer)
        assert file is not None, "has_head has found it"
        _fill(head, MtpWeights(file, head, main.dtype, main.device, layer).state_dict(), main.device, main.dtype)
    else:
        _fill(head, _stored_weights(name, config, head, main), main.device, None)
    decoder, own = main.get_decoder(), head.get_decoder()
    del own.rotary_emb
    stored = own.norm.weight.dtype
    if quantization is not None or (main.device.type == "cpu" and stored.itemsize < main.dtype.itemsize):
        Packer(stored, main.dtype, main.device, quantization).finish(head)
    for weight in (x for x in head.parameters() if type(x) is torch.nn.Parameter):
        weight.data = weight.data.to(main.dtype)
    choose_experts(head)
    own.rotary_emb, head.lm_head = decoder.rotary_emb, main.get_output_embeddings()
    own.embed_tokens.embeddings, own.embed_tokens.previous = main.get_input_embeddings(), HiddenStates(main, short)
    return head.eval()


def _gguf_with_head(name: str, layers: int) -> GgufFile | None:
    """Returns the model's own file if it has a head after so many layers, and else the head's file beside it."""
    first = f"blk.{layers}.nextn.eh_proj.weight"
    if first in (own := GgufFile(name)).tensors:
        return own
    if (path := head_beside(name)) is None:
        return None
    if first not in (other := GgufFile(path)).tensors:
        raise ValueError(f"{path} has no MTP head for the {layers} layers of {name}; replace it, or move it away")
    return other


def _without_vocabulary(config: Any) -> Any:
    """Makes a head that has only its own weights."""
    own = copy.deepcopy(config.get_text_config(decoder=True))
    vars(own).pop("quantization_config", None)
    own.update({"num_hidden_layers": 1, "layer_types": ["full_attention"], "tie_word_embeddings": False})
    own.update({"vocab_size": 1, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None})
    head = auto_class(own).from_config(own, attn_implementation=NAME)
    head.model.embed_tokens = MtpInput(own, type(head.model.norm))
    del head.lm_head
    return head


def _stored_weights(name: str, config: Any, empty: Any, main: Any) -> dict[str, Any]:
    """Returns a head's weights in a checkpoint, unread, and refuses it unless they fill the head exactly."""
    published = Quantization.of(name, config)
    readable = published if published is not None and published.readable else None
    found = checkpoints.state_dict(name, readable, empty, main.dtype, main.device)
    found = {key: x for whole, x in found.items() if (key := whole.removeprefix("model.")).startswith("mtp.")}
    names = {
        key: next(new + key.removeprefix(old) for old, new in STORED_NAMES.items() if key.startswith(old))
        for key in empty.state_dict()
    }
    unused = [key for key in found.keys() - names.values() if not completeness.HARMLESS.search(key.partition(".")[2])]
    if cause := completeness.faults(set(names.values()) - found.keys(), unused, ()):
        raise ValueError(f"the MTP head of {name} cannot be loaded: {cause}")
    return {key: found[stored] for key, stored in names.items()}


def _fill(head: Any, weights: dict[str, Any], device: torch.device, dtype: torch.dtype | None) -> None:
    for key, unread in weights.items():
        path, _, name = key.rpartition(".")
        module, weight = head.get_submodule(path), unread[...].to(device=device, dtype=dtype, copy=True)
        if weight.shape != (own := module._parameters[name].shape) or not weight.is_floating_point():
            found = f"{str(weight.dtype).removeprefix('torch.')} {list(weight.shape)}"
            raise ValueError(f"the MTP head's {key} is {found}, and needs floats of the shape {list(own)}")
        module._parameters[name] = torch.nn.Parameter(weight, False) if type(weight) is torch.Tensor else weight
