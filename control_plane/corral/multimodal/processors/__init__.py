"""Image processors, one for each model family, configured from the model's own files."""

from contextlib import suppress
from typing import Any

import msgspec

from corral.multimodal.base import CannotPreprocess, Processor
from corral.multimodal.processors.idefics3 import Idefics3
from corral.multimodal.processors.qwen_vl import QwenVl
from corral.prompts.bundle import MODEL_FILE_NAMES, TokenizerError, read_json
from corral.prompts.tokenizer import Tokenizer

_FAMILIES: dict[str, type[Idefics3 | QwenVl]] = {
    "idefics3": Idefics3,
    "smolvlm": Idefics3,
    "qwen2_vl": QwenVl,
    "qwen2_5_vl": QwenVl,
    "qwen3_vl": QwenVl,
    "qwen3_vl_moe": QwenVl,
}
#: By the start of the class name in its processor's config, which a family's new models and fine-tunes keep.
_PROCESSORS: dict[str, type[Idefics3 | QwenVl]] = {
    "Idefics3": Idefics3,
    "SmolVLM": Idefics3,
    "Qwen2VL": QwenVl,
    "Qwen2_5_VL": QwenVl,
    "Qwen3VL": QwenVl,
}


def find_processor(tokenizer: Tokenizer, takes_images: bool | None) -> Processor:
    """`takes_images` is what the engine reported, or None if it did not."""
    if takes_images is False:
        raise CannotPreprocess("takes only text, not images")
    try:
        model, flat, outer = (read_json(tokenizer.model_files, name) for name in MODEL_FILE_NAMES)
    except TokenizerError as error:
        raise _unsupported(error.message) from None
    # Newer files hold the image processor's settings inside the processor's.
    nested = outer.get("image_processor")
    settings = nested if isinstance(nested, dict) else flat
    kind = str(model.get("model_type", ""))[:60]
    if not (takes_images or settings or kind in _FAMILIES or "vision_config" in model):
        raise CannotPreprocess("takes only text, not images")
    class_name = str(settings.get("image_processor_type", ""))
    family = next((one for start, one in _PROCESSORS.items() if class_name.startswith(start)), _FAMILIES.get(kind))
    if not (family or kind):
        raise _unsupported("it has no config.json with a model_type; resume the worker to fetch its files again")
    if family is None:
        raise _unsupported(
            f"its family is {kind!r}, and Corral has only the image processors of {', '.join(_FAMILIES)}"
        )
    if not settings:
        raise _unsupported("its stored files have no preprocessor_config.json")
    given = settings | {"image_seq_len": outer.get("image_seq_len") or _tokens_per_tile(model)}
    try:
        processor = msgspec.convert(_without_nulls(given), family)
    except msgspec.ValidationError as error:
        raise _unsupported(f"its image settings cannot be used: {error}") from None
    if tokenizer.token_id(processor.special_tokens.placeholder) is None:
        raise _unsupported(f"its tokenizer has no {processor.special_tokens.placeholder}")
    return processor


def _tokens_per_tile(model: dict[str, Any]) -> int | None:
    with suppress(KeyError, TypeError, ZeroDivisionError):
        vision = model["vision_config"]
        return int((vision["image_size"] // vision["patch_size"]) ** 2 // model["scale_factor"] ** 2)
    return None


def _without_nulls(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {name: _without_nulls(inner) for name, inner in value.items() if inner is not None}


def _unsupported(cause: str) -> CannotPreprocess:
    return CannotPreprocess(f"cannot be sent images over gRPC: {cause}")
