"""Each protocol's MultimodalInputs. `pixels` is false for a leg that gets embeddings or KV pages instead."""

from collections.abc import Sequence

from smg_grpc_proto.generated import common_pb2, sglang_scheduler_pb2, tokenspeed_scheduler_pb2, vllm_engine_pb2

from corral.domain.images import Image
from corral.engines.media.packer import Packer, Tensor


def tokenspeed_inputs(
    images: Sequence[Image], packer: Packer, *, pixels: bool
) -> tokenspeed_scheduler_pb2.MultimodalInputs:
    """An item for each image."""
    inputs = tokenspeed_scheduler_pb2.MultimodalInputs()
    for image in images:
        item = inputs.items.add(
            modality=common_pb2.IMAGE, content_hash=image.content_hash, placeholder_token_id=image.placeholder_token_id
        )
        for span in image.placeholders:
            item.placeholders.add(offset=span.offset, length=span.length)
        for name, tensor in _grids([image]).items():
            packer.fill(item.model_specific_tensors[name], tensor)
        if pixels:
            packer.fill(item.encoder_input, packer.pixels([image]))
    return inputs


def sglang_inputs(images: Sequence[Image], packer: Packer) -> sglang_scheduler_pb2.MultimodalInputs:
    """All images in one tensor, always inline. SGLang fills every position of a range with an embedding."""
    inputs = sglang_scheduler_pb2.MultimodalInputs(im_token_id=images[0].placeholder_token_id)
    for image in images:
        for span in image.placeholders:
            inputs.mm_placeholders.add(offset=span.offset, length=span.length)
    for name, tensor in _grids(images).items():
        packer.fill(inputs.model_specific_tensors[name], tensor)
    packer.fill(inputs.pixel_values, packer.pixels(images))
    return inputs


def vllm_inputs(images: Sequence[Image], packer: Packer, *, pixels: bool) -> vllm_engine_pb2.MultimodalInputs:
    """All images in one tensor, with the keys by which vLLM cuts it up again."""
    inputs = vllm_engine_pb2.MultimodalInputs(
        modality=common_pb2.IMAGE,
        im_token_id=images[0].placeholder_token_id,
        mm_hashes=[image.content_hash.hex() for image in images],
    )
    for image in images:
        # vLLM counts one image a range, and finds the placeholders in it by their token.
        first, last = image.placeholders[0], image.placeholders[-1]
        inputs.mm_placeholders.add(offset=first.offset, length=last.offset + last.length - first.offset)
    tensors = _grids(images)
    if tensors:
        inputs.batched_keys.extend(tensors)
        inputs.keep_on_cpu_keys.append("image_grid_thw")
        if pixels:
            inputs.flat_keys["pixel_values"] = "patches_per_image"
    elif pixels:
        counts = [image.pixels.shape[0] for image in images]
        tensors["num_patches"] = Tensor.of_integers(counts, len(images))
        # Every tile is full, but vLLM's Idefics3 insists on the mask.
        tensors["pixel_attention_mask"] = Tensor.of_ones(sum(counts), *images[0].pixels.shape[2:])
        inputs.batched_keys.append("num_patches")
        inputs.flat_keys.update(pixel_values="num_patches", pixel_attention_mask="num_patches")
    for name, tensor in tensors.items():
        packer.fill(inputs.model_specific_tensors[name], tensor)
    if pixels:
        packer.fill(inputs.pixel_values, packer.pixels(images))
    return inputs


def _grids(images: Sequence[Image]) -> dict[str, Tensor]:
    """Qwen's side tensors. Its positions depend on them, so every leg gets them."""
    grids = [count for image in images for count in image.pixels.grid or ()]
    if not grids:
        return {}
    return {
        "image_grid_thw": Tensor.of_integers(grids, len(images), 3),
        "patches_per_image": Tensor.of_integers([image.pixels.shape[0] for image in images], len(images)),
    }
