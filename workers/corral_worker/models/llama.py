"""Llama, over a flat batch of tokens and a paged cache. Qwen2 and Qwen3 differ only in biases and norms."""

from collections.abc import Sequence

import torch
from torch import Tensor

from corral_worker.kernels.base import Batch, HeadNorm, Kernels, PagedAttention, Rotation
from corral_worker.models.config import ModelConfig
from corral_worker.models.layers import Rotary, WeightSource, load_linear
from corral_worker.models.linear import Linear

#: Of the language model's tensors in a vision model.
TEXT_PREFIXES = ("model.text_model.", "lm_head.")


class Attention:
    def __init__(self, config: ModelConfig, weights: WeightSource, prefix: str, kernels: Kernels) -> None:
        self._kernels = kernels
        self._head_size = config.head_size
        hidden = config.hidden_size
        q_size, kv_size = config.heads * config.head_size, config.kv_heads * config.head_size
        sizes = {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size}
        self._qkv = load_linear(weights, prefix, hidden, sizes, config.qkv_bias)
        self._out = load_linear(weights, prefix, q_size, {"o_proj": hidden}, config.output_bias)
        self._norm = None
        if config.head_norms:
            counts = {"q_norm": config.heads, "k_norm": config.kv_heads}
            rows = [
                weights.take(f"{prefix}.{name}.weight", config.head_size).expand(n, -1) for name, n in counts.items()
            ]
            self._norm = HeadNorm(torch.cat(rows), config.norm_eps)

    def __call__(self, x: Tensor, cache: Tensor, slots: Tensor, rotation: Rotation, attend: PagedAttention) -> Tensor:
        qkv = self._qkv(x).view(len(x), -1, self._head_size)
        queries = self._kernels.rotate_and_store(qkv, self._norm, rotation, cache, slots)
        return self._out(attend(queries, cache).flatten(1))


class FeedForward:
    def __init__(self, config: ModelConfig, weights: WeightSource, prefix: str, kernels: Kernels) -> None:
        self._kernels = kernels
        hidden, inner, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        self._gate_up = load_linear(weights, prefix, hidden, {"gate_proj": inner, "up_proj": inner}, bias)
        self._down = load_linear(weights, prefix, inner, {"down_proj": hidden}, bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._kernels.silu_and_multiply(self._gate_up(x)))


class Layer:
    def __init__(self, config: ModelConfig, weights: WeightSource, prefix: str, kernels: Kernels) -> None:
        self.attention_norm = weights.take(f"{prefix}.input_layernorm.weight", config.hidden_size)
        self.attention = Attention(config, weights, f"{prefix}.self_attn", kernels)
        self.feed_forward_norm = weights.take(f"{prefix}.post_attention_layernorm.weight", config.hidden_size)
        self.feed_forward = FeedForward(config, weights, f"{prefix}.mlp", kernels)


def _load_tables(config: ModelConfig, weights: WeightSource, embeddings_name: str) -> tuple[Tensor, Tensor]:
    """The embeddings and the output layer. As in transformers, tying only fills in the one that is not stored."""
    names = [embeddings_name, "lm_head.weight"]
    if config.tied_embeddings:
        names = [name for name in names if name in weights] or names
    tables = [weights.take(name, config.vocab_size, config.hidden_size) for name in names]
    embeddings, head = tables[0], tables[-1]
    return embeddings, embeddings if config.tied_embeddings and head.equal(embeddings) else head


class Llama:
    def __init__(self, config: ModelConfig, weights: WeightSource, kernels: Kernels) -> None:
        self.kernels = kernels
        self._eps = config.norm_eps
        self._rotary = Rotary(config, weights.dtype, weights.device)
        prefix = "model.text_model" if config.vision else "model"
        self._embeddings, head = _load_tables(config, weights, f"{prefix}.embed_tokens.weight")
        self._head = Linear(head)
        self._layers = [Layer(config, weights, f"{prefix}.layers.{i}", kernels) for i in range(config.layers)]
        self._norm = weights.take(f"{prefix}.norm.weight", config.hidden_size)

    def __call__(self, batch: Batch, caches: Sequence[Tensor]) -> Tensor:
        """Store the batch's keys and values, and return float32 logits for its `logit_rows`."""
        return self.logits(self.hidden_states(batch, caches))

    def logits(self, states: Tensor) -> Tensor:
        return self._head(states).float()

    def hidden_states(self, batch: Batch, caches: Sequence[Tensor]) -> Tensor:
        add_norm = self.kernels.add_rms_norm
        rotation = self._rotary(batch.positions)
        attend = self.kernels.paged_attention(batch)

        x = self._embeddings[batch.tokens]
        if batch.images:
            x[batch.images.rows] = batch.images.embeddings.to(x.dtype)
        residual = torch.zeros_like(x)
        for layer, cache in zip(self._layers, caches, strict=True):
            x = add_norm(x, residual, layer.attention_norm, self._eps)
            x = layer.attention(x, cache, batch.slots, rotation, attend)
            x = add_norm(x, residual, layer.feed_forward_norm, self._eps)
            x = layer.feed_forward(x)
        return add_norm(x[batch.logit_rows], residual[batch.logit_rows], self._norm, self._eps)
