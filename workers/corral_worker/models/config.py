"""Parses a model's `config.json` and `generation_config.json`."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from corral_worker.errors import StartupError
from corral_worker.models import support
from corral_worker.models.support import IDEFICS3, require
from corral_worker.sampling_params import SamplingParams

log = logging.getLogger(__name__)

SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
#: Defaults of transformers' `generate` that a request cannot express.
_IGNORED_DEFAULTS = (
    "bad_words_ids",
    "begin_suppress_tokens",
    "no_repeat_ngram_size",
    "sequence_bias",
    "suppress_tokens",
)


@dataclass(frozen=True)
class RopeScaling:
    """Its repr is hashed into the checkpoint's fingerprint, so a rename breaks transfers between versions."""

    factor: float
    low_turns: float  # low_freq_factor
    high_turns: float  # high_freq_factor
    original_context: int


@dataclass(frozen=True)
class VisionConfig:
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    norm_eps: float
    tile_size: int
    patch_size: int
    merge: int  # the pixel shuffle's scale factor: merge x merge patches become one token
    image_token: int

    @property
    def tile_tokens(self) -> int:
        return (self.tile_size // self.patch_size // self.merge) ** 2


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    context_length: int
    norm_eps: float
    rope_theta: float
    rope_scaling: RopeScaling | None
    qkv_bias: bool
    output_bias: bool
    head_norms: bool
    mlp_bias: bool
    tied_embeddings: bool
    dtype: str | None
    bos_token: int | None
    pad_token: int | None
    eos_tokens: frozenset[int]
    sampling_defaults: Mapping[str, Any]
    vision: VisionConfig | None


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return value


def read_config(folder: Path) -> ModelConfig:
    support.check_files(folder)
    config = read_json(folder / "config.json")
    generation_path = folder / "generation_config.json"
    generation = read_json(generation_path) if generation_path.exists() else {}
    if ignored := [name for name in _IGNORED_DEFAULTS if generation.get(name)]:
        log.warning("generation_config.json sets %s, which this worker does not apply", ", ".join(ignored))
    try:
        return parse_config(config, generation)
    except KeyError as error:
        raise StartupError(f"{folder / 'config.json'} has no {error}") from error
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise StartupError(f"the configuration in {folder} is invalid: {error}") from error


def parse_config(config: dict[str, Any], generation: dict[str, Any]) -> ModelConfig:
    """The fallbacks are transformers' defaults, which checkpoints omit."""
    architecture = support.check_architecture(config)
    support.check_fields(config)
    vision = None
    if architecture == IDEFICS3:
        vision, config = _vision(config), _language_model(config, generation)
    require("activation", config.get("hidden_act", "silu"), ("silu", "swish"))
    is_qwen2, is_qwen3 = architecture == "Qwen2ForCausalLM", architecture == "Qwen3ForCausalLM"
    is_qwen = is_qwen2 or is_qwen3
    context_length = int(config.get("max_position_embeddings", 32768 if is_qwen else 2048))
    support.check_attention(config, context_length, is_qwen=is_qwen)
    rope = _rope_parameters(config, context_length)
    heads = int(config["num_attention_heads"])
    vocab_size = int(config["vocab_size"])
    defaults = {name: generation[name] for name in SAMPLING_DEFAULTS if generation.get(name) is not None}
    SamplingParams(**defaults)  # validate now, or a bad default would fail every request
    eos_tokens = _token_set(config.get("eos_token_id")) | _token_set(generation.get("eos_token_id"))
    return ModelConfig(
        architecture=architecture,
        model_type=config.get("model_type", ""),
        vocab_size=vocab_size,
        hidden_size=int(config["hidden_size"]),
        intermediate_size=int(config["intermediate_size"]),
        layers=int(config["num_hidden_layers"]),
        heads=heads,
        kv_heads=int(config.get("num_key_value_heads", 32 if is_qwen else None) or heads),
        head_size=int(config.get("head_dim") or (128 if is_qwen3 else config["hidden_size"] // heads)),
        context_length=context_length,
        norm_eps=float(config.get("rms_norm_eps", 1e-6)),
        rope_theta=float(rope.get("rope_theta") or config.get("rope_theta") or 10000),
        rope_scaling=_rope_scaling(rope),
        qkv_bias=is_qwen2 or bool(config.get("attention_bias")),
        output_bias=not is_qwen2 and bool(config.get("attention_bias")),
        head_norms=is_qwen3,
        mlp_bias=not is_qwen and bool(config.get("mlp_bias")),
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        dtype=config.get("dtype") or config.get("torch_dtype"),
        bos_token=config.get("bos_token_id"),
        pad_token=config.get("pad_token_id"),
        eos_tokens=frozenset(token for token in eos_tokens if 0 <= token < vocab_size),
        sampling_defaults=defaults,
        vision=vision,
    )


def _vision(config: dict[str, Any]) -> VisionConfig:
    tower = config["vision_config"]
    support.check_fields(tower)
    require("vision activation", tower.get("hidden_act", "gelu_pytorch_tanh"), ("gelu_pytorch_tanh",))
    vision = VisionConfig(
        hidden_size=int(tower.get("hidden_size", 1152)),
        intermediate_size=int(tower.get("intermediate_size", 3072)),
        layers=int(tower.get("num_hidden_layers", 12)),
        heads=int(tower.get("num_attention_heads", 16)),
        norm_eps=float(tower.get("layer_norm_eps", 1e-6)),
        tile_size=int(tower.get("image_size", 224)),
        patch_size=int(tower.get("patch_size", 32)),
        merge=int(config.get("scale_factor", 2)),
        image_token=int(config.get("image_token_id", 128257)),
    )
    if vision.tile_size % (vision.patch_size * vision.merge):
        raise ValueError("image_size is not a multiple of patch_size times scale_factor")
    return vision


def _language_model(config: dict[str, Any], generation: dict[str, Any]) -> dict[str, Any]:
    text: dict[str, Any] = config["text_config"]
    support.check_fields(text)
    require("language model", text.get("model_type", "llama"), ("llama",))
    whole = {name: config.get(name) for name in ("model_type", "tie_word_embeddings", "dtype", "torch_dtype")}
    # text_config's EOS token is the base language model's, and may be wrong for the vision model.
    return text | whole | {"eos_token_id": generation.get("eos_token_id", text.get("eos_token_id"))}


def _rope_parameters(config: dict[str, Any], context_length: int) -> dict[str, Any]:
    # transformers 5 replaced `rope_theta` and `rope_scaling` with `rope_parameters`.
    rope: dict[str, Any] = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if nested := [name for name, value in rope.items() if isinstance(value, dict)]:
        raise StartupError(f"unsupported rope_parameters for each kind of layer: config.json sets {nested[0]}")
    share = rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1
    require("partial_rotary_factor", share, (1,))
    original = "original_max_position_embeddings"
    return rope | {original: config.get(original) or rope.get(original) or context_length}


def _rope_scaling(rope: dict[str, Any]) -> RopeScaling | None:
    kind = rope.get("rope_type") or rope.get("type") or "default"
    require("rope scaling", kind, ("default", "llama3"))
    if kind == "default":
        return None
    factor, low, high = (float(rope[name]) for name in ("factor", "low_freq_factor", "high_freq_factor"))
    if not low < high:
        raise ValueError("low_freq_factor must be below high_freq_factor")
    return RopeScaling(factor, low, high, int(rope["original_max_position_embeddings"]))


def _token_set(value: int | list[int] | None) -> set[int]:
    if value is None:
        return set()
    return set(value) if isinstance(value, list) else {value}
