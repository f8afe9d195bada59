"""Expanding each image's placeholder in a prompt to the tokens that the model expects."""

from collections.abc import Sequence

from corral.domain.errors import InvalidRequest
from corral.domain.images import Image, Span
from corral.multimodal.base import LoadedImage
from corral.prompts.tokenizer import Tokenizer


def expand(ids: list[int], images: Sequence[LoadedImage], tokenizer: Tokenizer) -> tuple[list[int], tuple[Image, ...]]:
    """`ids` has one placeholder for each image. Returns the prompt as the model sees it, and the images in it."""
    if not images:
        return ids, ()
    text = images[0].special_tokens.placeholder
    [placeholder] = tokenizer.token_ids([text])
    if (found := ids.count(placeholder)) != len(images):
        cause = (
            "The model's chat template leaves images out of some messages: put them in a user message"
            if found < len(images)
            else f"The text must not contain {text}, which this model reserves for images"
        )
        raise InvalidRequest(f"{cause} (images: {len(images)}, placeholders: {found})", param="messages")
    expanded: list[int] = []
    placed, start = [], 0
    for image in images:
        end = ids.index(placeholder, start)
        expanded += ids[start:end]
        spans, length = [], image.processed.run_length
        for token in tokenizer.encode(image.processed.layout, add_special_tokens=False):
            if token == placeholder:
                spans.append(Span(len(expanded), length))
            expanded += [token] * (length if token == placeholder else 1)
        placed.append(Image(image.content_hash, image.file, image.processed.pixels, placeholder, tuple(spans)))
        start = end + 1
    return expanded + ids[start:], tuple(placed)
