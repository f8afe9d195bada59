"""Writes a Llama checkpoint with random weights."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file

#: Llama 3.1 8B's sizes.
LLAMA_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
}
TINY = dict(zip(LLAMA_8B, (200, 64, 96, 1, 4, 1, 512), strict=True))


def write_checkpoint(folder: Path, sizes: Mapping[str, int]) -> None:
    """A file for each layer, so that little memory is needed."""
    vocab, hidden, inner = sizes["vocab_size"], sizes["hidden_size"], sizes["intermediate_size"]
    kv = hidden // sizes["num_attention_heads"] * sizes["num_key_value_heads"]
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        **{f"self_attn.{name}_proj": (kv if name in "kv" else hidden, hidden) for name in "qkvo"},
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    shards = [{"model.embed_tokens": (vocab, hidden), "model.norm": (hidden,), "lm_head": (vocab, hidden)}]
    for number in range(sizes["num_hidden_layers"]):
        shards.append({f"model.layers.{number}.{name}": shape for name, shape in layer.items()})

    torch.manual_seed(0)
    files: dict[str, str] = {}
    for number, shapes in enumerate(shards):
        tensors = {f"{name}.weight": _random(shape) for name, shape in shapes.items()}
        save_file(tensors, folder / f"{number}.safetensors")
        files |= dict.fromkeys(tensors, f"{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    config = {"architectures": ["LlamaForCausalLM"], "dtype": "bfloat16", "rope_theta": 500_000, **sizes}
    (folder / "config.json").write_text(json.dumps(config))


def _random(shape: tuple[int, ...]) -> torch.Tensor:
    """Scaled so that each layer's output is about as large as its input."""
    values = torch.randn(shape, device="cuda" if torch.cuda.is_available() else "cpu")
    return (1 + values / 10 if len(shape) == 1 else values / shape[1] ** 0.5).bfloat16().cpu()


if __name__ == "__main__":
    write_checkpoint(Path(sys.argv[1]), {"8b": LLAMA_8B, "tiny": TINY}[sys.argv[2]])
