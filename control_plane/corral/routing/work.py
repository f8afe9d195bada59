"""How much work a worker has been sent, for the autoscaler."""

import math
import time
from dataclasses import dataclass

from corral.domain.workers import CacheHits

# Lets the estimate rise again, after an image that was small or cached.
_IMAGE_DRIFT = 1.05


@dataclass(slots=True)
class Work:
    #: The time that its prompts or images take it, and the time that they have spent behind others.
    secs: float = 0.0
    queued_secs: float = 0.0
    cache_hits: CacheHits = CacheHits()  # noqa: RUF009
    _image_secs: float = math.inf

    def record_hit(self, tokens: int) -> None:
        now = time.time()
        self.cache_hits = CacheHits(self.cache_hits.worth(now) + tokens, now)

    def record_image(self, secs: float, *, was_alone: bool) -> None:
        """An image that had the encoder to itself shows the time that one takes. The others bound it."""
        if was_alone and self._image_secs < math.inf:
            self._image_secs += (secs - self._image_secs) / 4
        else:
            self._image_secs = min(secs, self._image_secs * _IMAGE_DRIFT)
        self.secs += min(secs, self._image_secs)
        self.queued_secs += 0 if was_alone else secs - self._image_secs
