"""Refuses a checkpoint whose configuration asks for something that the worker does not compute."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from corral_worker.errors import StartupError

IDEFICS3 = "Idefics3ForConditionalGeneration"
#: Each architecture's `model_type`.
ARCHITECTURES = {
    "LlamaForCausalLM": "llama",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    IDEFICS3: "idefics3",
}
# Without its window, Mistral computes what Llama does.
_SAME_AS = {"llama": "mistral"}
_QUANTIZED = "quantized checkpoint"
_MERGE_IT = "adapter that is not merged into the weights"
#: Files that change what the weights mean, whatever config.json says.
REFUSED_FILES = {
    "hf_quant_config.json": _QUANTIZED,
    "quant_config.json": _QUANTIZED,
    "quantize_config.json": _QUANTIZED,
    "adapter_config.json": _MERGE_IT,
}
#: Fields of config.json that must be absent or empty.
_REFUSED_FIELDS = {
    "quantization_config": _QUANTIZED,
    "compression_config": _QUANTIZED,
    "quantization": _QUANTIZED,
    "use_sliding_window": "sliding-window attention",
    "attention_chunk_size": "chunked attention",
    "kv_sharing_modes": "KV sharing between layers",
    "per_layer_config": "settings for single layers",
    "transformers_weights": "name for the weights' file",
}


def require(what: str, value: object, supported: Collection[object]) -> None:
    if value not in supported:
        raise StartupError(f"unsupported {what} {value}; supported: {', '.join(map(str, supported))}")


def check_files(folder: Path) -> None:
    for name, what in REFUSED_FILES.items():
        if (folder / name).exists():
            raise StartupError(f"unsupported {what}: the model has the file {name}")


def check_fields(config: dict[str, Any]) -> None:
    """For the whole configuration, or for its text or vision part."""
    for name, what in _REFUSED_FIELDS.items():
        if config.get(name):
            raise StartupError(f"unsupported {what}: config.json sets {name}")


def check_architecture(config: dict[str, Any]) -> str:
    """Returns the architecture. transformers goes by `model_type` and other engines by this, so both must agree."""
    architecture: str = (config.get("architectures") or [config["model_type"]])[0]
    require("architecture", architecture, ARCHITECTURES)
    expected = ARCHITECTURES[architecture]
    if config.get("model_type", expected) not in (expected, _SAME_AS.get(expected, expected)):
        raise StartupError(f"config.json has model_type {config['model_type']}, but {architecture} needs {expected}")
    return architecture


def check_attention(config: dict[str, Any], context_length: int, *, is_qwen: bool) -> None:
    if config.get("is_causal") is False:
        raise StartupError("unsupported bidirectional attention: config.json sets is_causal to false")
    for kind in config.get("layer_types") or ():
        require("layer_types entry", kind, ("full_attention",))
    window = config.get("sliding_window", 4096 if config.get("model_type") == "mistral" else None) or 0
    # Qwen's checkpoints name a window that counts only with use_sliding_window.
    if 0 < window < context_length and config.get("use_sliding_window", not is_qwen):
        raise StartupError(f"unsupported sliding-window attention: the model's sliding_window is {window}")
