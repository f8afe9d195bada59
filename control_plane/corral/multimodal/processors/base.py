"""The settings that all of transformers' image processors have."""

from typing import Annotated

from msgspec import Meta, Struct
from PIL.Image import Resampling

from corral.domain.images import Normalization

Count = Annotated[int, Meta(ge=1)]
ChannelValues = float | tuple[float, float, float]


class ProcessorConfig(Struct, frozen=True, kw_only=True):
    """Each subclass sets defaults for the first three fields."""

    resample: Resampling
    image_mean: ChannelValues
    image_std: ChannelValues
    do_resize: bool = True
    do_rescale: bool = True
    do_normalize: bool = True
    rescale_factor: float = 1 / 255

    def __post_init__(self) -> None:
        if not self.do_resize:
            raise ValueError("do_resize is off, so nothing would bound an image's tokens")

    @property
    def normalization(self) -> Normalization:
        mean, std = (self.image_mean, self.image_std) if self.do_normalize else (0.0, 1.0)
        return Normalization(self.rescale_factor if self.do_rescale else 1.0, _per_channel(mean), _per_channel(std))


def _per_channel(value: ChannelValues) -> tuple[float, ...]:
    return value if isinstance(value, tuple) else (value,) * 3
