"""The types that image processors take and return."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol

from corral.domain.images import Pixels

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

Detail = Literal["auto", "low", "high"]


class BadImage(Exception):
    """The message is a predicate, such as "is corrupt". The caller prefixes it with the image's name."""

    def __init__(self, message: str, code: str = "invalid_image") -> None:
        super().__init__(message)
        self.code = code


class CannotPreprocess(Exception):
    """The message is a predicate, such as "takes only text". The caller prefixes it with the model's name."""


@dataclass(frozen=True)
class ImageTokens:
    """The special tokens that stand for an image in a prompt."""

    #: The token that the image's embeddings replace.
    placeholder: str
    #: What the chat template writes for an image part.
    in_template: str


@dataclass(frozen=True)
class Processed:
    pixels: Pixels
    #: The text that replaces the template's placeholder. Each placeholder in it expands to `run_length` tokens.
    layout: str
    run_length: int
    #: Names any preprocessing other than the model's default. It is part of the content hash.
    variant: str = ""


@dataclass(frozen=True)
class LoadedImage:
    """A preprocessed image whose position in the prompt is not known yet."""

    content_hash: bytes
    file: bytes = field(repr=False)
    special_tokens: ImageTokens
    processed: Processed

    @property
    def placeholder_count(self) -> int:
        return self.processed.layout.count(self.special_tokens.placeholder) * self.processed.run_length


class Processor(Protocol):
    """One model's preprocessing. Equal settings compare equal, so it can be part of a cache key."""

    @property
    def special_tokens(self) -> ImageTokens: ...

    def __hash__(self) -> int: ...

    def process(self, picture: "Picture", detail: Detail, max_tiles: int | None) -> Processed: ...
