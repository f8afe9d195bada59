"""Checks a request's `mm_inputs` against the model and the prompt."""

from itertools import pairwise

from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb

from corral_worker.engine.request import Image
from corral_worker.errors import InvalidRequest
from corral_worker.models.config import ModelConfig, VisionConfig
from corral_worker.multimodal.tensors import check_tensor, read_floats
from corral_worker.raw import RawTensor

HASH_BYTES = 32


def parse_images(inputs: pb.MultimodalInputs, config: ModelConfig, prompt: list[int] | None) -> list[Image]:
    """Validate everything but the pixels. An encode worker has no `prompt`."""
    if not inputs.items:
        return []
    vision = config.vision
    if vision is None:
        raise InvalidRequest("mm_inputs has items, but this model takes only text")
    if sum(len(item.placeholders) for item in inputs.items) * vision.tile_tokens > config.context_length:
        raise InvalidRequest("mm_inputs has more placeholders than fit in the model's context")
    images = [_parse_item(f"mm_inputs.items[{i}]", item, vision, prompt) for i, item in enumerate(inputs.items)]
    offsets = sorted(offset for image in images for offset in image.offsets)
    if prompt is not None and any(second - first < vision.tile_tokens for first, second in pairwise(offsets)):
        raise InvalidRequest("mm_inputs has placeholders that overlap")
    return images


def read_pixels(inputs: pb.MultimodalInputs, index: int, config: ModelConfig) -> RawTensor:
    """Call `parse_images` first."""
    assert config.vision
    item, size = inputs.items[index], config.vision.tile_size
    if item.encoder_input.WhichOneof("payload") is None:
        raise InvalidRequest(f"mm_inputs.items[{index}] has no pixels in encoder_input")
    try:
        return read_floats(item.encoder_input, (len(item.placeholders), 3, size, size))
    except ValueError as error:
        raise InvalidRequest(f"mm_inputs.items[{index}].encoder_input is invalid: {error}") from None


def _parse_item(name: str, item: pb.MultimodalItem, vision: VisionConfig, prompt: list[int] | None) -> Image:
    if item.modality not in (common_pb2.IMAGE, common_pb2.MODALITY_UNSPECIFIED):
        raise InvalidRequest(f"{name}.modality must be IMAGE")
    if len(item.content_hash) != HASH_BYTES:
        raise InvalidRequest(f"{name}.content_hash has {len(item.content_hash)} bytes, not {HASH_BYTES}")
    if not item.placeholders:
        raise InvalidRequest(f"{name} has no placeholders")
    token = item.placeholder_token_id if item.HasField("placeholder_token_id") else vision.image_token
    run = [token] * vision.tile_tokens
    for span in item.placeholders:
        if span.length != len(run):
            raise InvalidRequest(f"{name} has a placeholder of length {span.length}, but a tile has {len(run)} tokens")
        if prompt is not None and prompt[span.offset : span.offset + span.length] != run:
            problem = "out of range" if span.offset + span.length > len(prompt) else f"not a run of token {token}"
            raise InvalidRequest(f"{name} has a placeholder at offset {span.offset} that is {problem}")
    for key, tensor in item.model_specific_tensors.items():  # this architecture uses none
        try:
            check_tensor(tensor)
        except ValueError as error:
            raise InvalidRequest(f"{name}.model_specific_tensors[{key[:100]!r}] is invalid: {error}") from None
    return Image(item.content_hash, [span.offset for span in item.placeholders])
