"""What the image families have in common."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol

from corral.domain.images import Pixels

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

Detail = Literal["auto", "low", "high"]


class BadImage(Exception):
    """The message goes on from the image's name: "is not an image"."""

    def __init__(self, message: str, code: str = "invalid_image") -> None:
        super().__init__(message)
        self.code = code


class CannotPreprocess(Exception):
    """The message goes on from the model's name."""


@dataclass(frozen=True)
class Marks:
    """How a family writes an image in a prompt."""

    #: The token that the image's embeddings replace.
    placeholder: str
    #: What its chat template writes for an image part.
    in_template: str


@dataclass(frozen=True)
class Processed:
    pixels: Pixels
    #: What replaces the template's placeholder. Each placeholder in it stands for a run of `run_length`.
    layout: str
    run_length: int
    #: Empty for the model's default preprocessing. Otherwise it names what was done instead.
    variant: str = ""


@dataclass(frozen=True)
class LoadedImage:
    """An image that has no place in a prompt yet."""

    content_hash: bytes
    file: bytes = field(repr=False)
    marks: Marks
    processed: Processed

    @property
    def placeholder_count(self) -> int:
        return self.processed.layout.count(self.marks.placeholder) * self.processed.run_length


class Processor(Protocol):
    """One model's preprocessing. Equal settings compare equal, so it can be part of a cache key."""

    @property
    def marks(self) -> Marks: ...

    def __hash__(self) -> int: ...

    def process(self, picture: "Picture", detail: Detail, max_tiles: int | None) -> Processed: ...
