"""A CPUInferKVCache with its pool, called synchronously."""

import torch

from sparse_kv import CPUInfer, CPUInferKVCache


def i32(*values):
    return torch.tensor(values, dtype=torch.int32)


class Blocks:
    def __init__(self, batch=1, blocks=64, threads=2, **config):
        defaults = {
            "layer_num": 2,
            "kv_head_num": 2,
            "q_head_num": 4,
            "head_dim": 64,
            "block_len": 32,
            "kv_type": "FP32",
        }
        self.cache = CPUInferKVCache(**defaults | config, max_block_num=batch * blocks)
        self.config, self.pool, self.blocks = self.cache.config, CPUInfer(threads), blocks
        self.table = torch.arange(batch * blocks, dtype=torch.int32).flip(0).view(batch, blocks)

    def run(self, task):
        self.pool.submit(task)
        self.pool.sync()

    def keys(self, tokens):
        return torch.randn(len(self.table), tokens, self.config.kv_head_num, self.config.head_dim)

    def query(self):
        return torch.randn(len(self.table), 1, self.config.q_head_num, self.config.head_dim)

    def span(self, dtype=torch.float32):
        return self.keys(self.blocks * self.config.block_len).zero_().to(dtype)

    def write(self, k, v, past=None, layer=0):
        past = past or [0] * len(k)
        spans = self.span(k.dtype), self.span(k.dtype)
        for span, rows in zip(spans, (k, v), strict=True):
            for b, start in enumerate(past):
                span[b, start : start + k.shape[1]] = rows[b]
        self.run(self.cache.get_and_update_kvcache_fp16(*spans, layer, self.table, self.blocks, i32(*past), k.shape[1]))
        return spans

    def read(self, lengths, layer=0):
        k, v = self.span(), self.span()
        self.run(self.cache.get_kvcache_fp16(k, v, -1, layer, self.table, self.blocks, i32(*lengths)))
        return k[:, : max(lengths)], v[:, : max(lengths)]

    def attend(self, q, lengths, topk=None, local=None, layer=0, step=0, sink=None):
        out, lse = torch.full_like(q, torch.nan), torch.full(q.shape[:3], torch.nan)
        self.run(self.cache.attn(q, out, lse, layer, step, self.table, i32(*lengths), topk, sink, local))
        return out, lse

    def step(self, q, k, v, lengths, topk=None, local=None, layer=0, step=0):
        out, lse = torch.full_like(q, torch.nan), torch.full(q.shape[:3], torch.nan)
        self.run(self.cache.attn_with_kvcache(q, k, v, out, lse, layer, self.table, lengths, step, topk, local))
        return out, lse

    def weigh(self, importance, layer=0):
        scores = torch.zeros(len(self.table), self.blocks * self.config.block_len, self.config.q_head_num)
        scores[:, : importance.shape[1]] = importance
        offsets = i32(*[0] * len(self.table))
        self.run(self.cache.update_importance(scores, layer, self.table, self.blocks, offsets, importance.shape[1]))

    def selected(self):
        """The last sequence's positions at the latest step, per KV head."""
        return self.cache._native.selected()

    def selected_blocks(self):
        return [sorted({position // self.config.block_len for position in head}) for head in self.selected()]
