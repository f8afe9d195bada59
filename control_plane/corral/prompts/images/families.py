"""Finding a model's preprocessing in its own files."""

from contextlib import suppress
from typing import Any

import msgspec

from corral.prompts.bundle import MODEL_FILE_NAMES, TokenizerError, read_json
from corral.prompts.images.base import CannotPreprocess, Processor
from corral.prompts.images.idefics3 import Idefics3
from corral.prompts.images.qwen import QwenVl
from corral.prompts.tokenizer import Tokenizer

_FAMILIES: dict[str, type[Idefics3 | QwenVl]] = {
    "idefics3": Idefics3,
    "smolvlm": Idefics3,
    "qwen2_vl": QwenVl,
    "qwen2_5_vl": QwenVl,
    "qwen3_vl": QwenVl,
    "qwen3_vl_moe": QwenVl,
}


def find_processor(tokenizer: Tokenizer, takes_images: bool | None) -> Processor:
    """`takes_images` is the engine's word, if it gave one."""
    if takes_images is False:
        raise CannotPreprocess("takes only text, not images")
    try:
        model, flat, outer = (read_json(tokenizer.model_files, name) for name in MODEL_FILE_NAMES)
    except TokenizerError as error:
        raise _cannot(error.message) from None
    # Newer files hold the image processor's settings inside the processor's.
    nested = outer.get("image_processor")
    settings = nested if isinstance(nested, dict) else flat
    kind = str(model.get("model_type", ""))[:60]
    if not (takes_images or settings or kind in _FAMILIES or "vision_config" in model):
        raise CannotPreprocess("takes only text, not images")
    if not kind:
        raise _cannot("its stored files have no config.json with a model_type; resume the worker to fetch them again")
    if kind not in _FAMILIES:
        raise _cannot(f"its family is {kind!r}, and Corral knows only {', '.join(_FAMILIES)}")
    if not settings:
        raise _cannot("its stored files have no preprocessor_config.json")
    given = settings | {"image_seq_len": outer.get("image_seq_len") or _tokens_a_tile(model)}
    try:
        processor = msgspec.convert(_without_nulls(given), _FAMILIES[kind])
    except msgspec.ValidationError as error:
        raise _cannot(f"its image settings cannot be used: {error}") from None
    if tokenizer.token_id(processor.marks.placeholder) is None:
        raise _cannot(f"its tokenizer has no {processor.marks.placeholder}")
    return processor


def _tokens_a_tile(model: dict[str, Any]) -> int | None:
    with suppress(KeyError, TypeError, ZeroDivisionError):
        vision = model["vision_config"]
        return int((vision["image_size"] // vision["patch_size"]) ** 2 // model["scale_factor"] ** 2)
    return None


def _without_nulls(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {name: _without_nulls(inner) for name, inner in value.items() if inner is not None}


def _cannot(cause: str) -> CannotPreprocess:
    return CannotPreprocess(f"cannot be sent images over gRPC: {cause}")
