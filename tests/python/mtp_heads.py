"""transformers' MTP head with random weights, and the logits that it drafts with."""

import copy

import pytest
import torch
import transformers

STORED = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "post_norm": "norm"}
STORED |= {"mtp_block": "layers.0"}


def new_head(model):
    """transformers' own head for a model, with random weights that Q8_0 holds exactly."""
    kind = getattr(transformers.modeling_layers, "MtpModel", None) or pytest.skip("this transformers has no MtpModel")
    model = copy.deepcopy(model)
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    torch.manual_seed(2)
    head = kind(model, 1).eval()
    for weight in head.layers.parameters():
        weight.data = (torch.randn_like(weight) * 30).round().clamp(-127, 127) / 256
    return head


def stored_weights(head):
    """A head's weights as Qwen's checkpoints have them, with each expert apart."""
    weights = {}
    for key, x in head.layers[0].state_dict().items():
        part, rest = key.split(".", 1)
        name = f"mtp.{STORED[part]}.{rest}"
        stem, _, stack = name.rpartition(".")
        if stem.endswith(".experts"):
            parts = zip(("gate_proj", "up_proj"), x.chunk(2, 1), strict=True) if "gate" in stack else [(stack, x)]
            weights |= {f"{stem}.{i}.{own}.weight": y.clone() for own, all_ in parts for i, y in enumerate(all_)}
        else:
            weights[name] = x
    return weights


@torch.no_grad()
def oracle_logits(model, head, tokens, count, begin=0):
    """The logits of `count` drafted tokens after these, from a head that has seen those from `begin` on."""
    hidden = model.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state[:, begin:]
    hidden, tokens, found = torch.cat([torch.zeros_like(hidden[:, :1]), hidden], 1), tokens[begin:], []
    for _ in range(count):
        positions, embeds = torch.arange(begin, begin + len(tokens))[None], head.embed_tokens(torch.tensor([tokens]))
        rotation = head.rotary_emb(embeds, positions.expand(3, -1, -1))
        causal = torch.full((1, 1, len(tokens), len(tokens)), -torch.inf).triu(1)
        out = head.layers[0](embeds, hidden, rotation, causal, positions, None)
        found.append(head.shared_head(out[0, -1]))
        hidden, tokens = torch.cat([hidden, out[:, -1:]], 1), [*tokens, int(found[-1].argmax())]
    return torch.stack(found)
