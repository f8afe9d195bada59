"""The vision side of Idefics3 and SmolVLM: a SigLIP tower, and the connector to the language model."""

from torch import Tensor
from torch.nn import functional

from corral_worker.models.config import VisionConfig
from corral_worker.models.layers import WeightSource, load_linear
from corral_worker.models.linear import Linear

_TOWER = "model.vision_model"
VISION_PREFIXES = (f"{_TOWER}.", "model.connector.")


class LayerNorm:
    def __init__(self, config: VisionConfig, weights: WeightSource, prefix: str) -> None:
        self._weight = weights.take(f"{prefix}.weight", config.hidden_size)
        self._bias = weights.take(f"{prefix}.bias", config.hidden_size)
        self._eps = config.norm_eps

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self._weight.shape, self._weight, self._bias, self._eps)


class Layer:
    def __init__(self, config: VisionConfig, weights: WeightSource, prefix: str) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        self._heads = config.heads
        self._attention_norm = LayerNorm(config, weights, f"{prefix}.layer_norm1")
        sizes = dict.fromkeys(("q_proj", "k_proj", "v_proj"), hidden)
        self._qkv = load_linear(weights, f"{prefix}.self_attn", hidden, sizes, bias=True)
        self._out = load_linear(weights, f"{prefix}.self_attn", hidden, {"out_proj": hidden}, bias=True)
        self._feed_forward_norm = LayerNorm(config, weights, f"{prefix}.layer_norm2")
        self._up = load_linear(weights, f"{prefix}.mlp", hidden, {"fc1": inner}, bias=True)
        self._down = load_linear(weights, f"{prefix}.mlp", inner, {"fc2": hidden}, bias=True)

    def __call__(self, x: Tensor) -> Tensor:
        """`x` is `[tiles, patches, hidden]`. Attention is bidirectional within each tile."""
        qkv = self._qkv(self._attention_norm(x)).view(*x.shape[:2], 3, self._heads, -1)
        queries, keys, values = qkv.permute(2, 0, 3, 1, 4)
        x = x + self._out(functional.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2))
        return x + self._down(functional.gelu(self._up(self._feed_forward_norm(x)), approximate="tanh"))


class Idefics3Tower:
    def __init__(self, config: VisionConfig, text_size: int, weights: WeightSource) -> None:
        self._config = config
        hidden, patch = config.hidden_size, config.patch_size
        filters = weights.take(f"{_TOWER}.embeddings.patch_embedding.weight", hidden, 3, patch, patch)
        self._patches = Linear(filters.flatten(1), weights.take(f"{_TOWER}.embeddings.patch_embedding.bias", hidden))
        patches = (config.tile_size // patch) ** 2
        self._positions = weights.take(f"{_TOWER}.embeddings.position_embedding.weight", patches, hidden)
        self._layers = [Layer(config, weights, f"{_TOWER}.encoder.layers.{i}") for i in range(config.layers)]
        self._norm = LayerNorm(config, weights, f"{_TOWER}.post_layernorm")
        self._connector = load_linear(
            weights, "model.connector.modality_projection", hidden * config.merge**2, {"proj": text_size}, bias=False
        )

    def __call__(self, pixels: Tensor) -> Tensor:
        """From whole tiles, `[tiles, 3, size, size]`, to `[tiles, tile_tokens, text_size]`."""
        tiles, patch, merge = len(pixels), self._config.patch_size, self._config.merge
        side = self._config.tile_size // patch
        patches = pixels.reshape(tiles, 3, side, patch, side, patch).permute(0, 2, 4, 1, 3, 5)
        x = self._patches(patches.reshape(tiles, side * side, -1)) + self._positions
        for layer in self._layers:
            x = layer(x)
        # Pixel shuffle: each square of `merge` by `merge` patches becomes one token.
        squares = self._norm(x).view(tiles, side // merge, merge, side // merge, merge, -1).transpose(2, 3)
        return self._connector(squares.reshape(tiles, self._config.tile_tokens, -1))
