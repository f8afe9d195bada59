import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from corral_worker.errors import InvalidRequest

GREEDY_BELOW = 1e-5


@dataclass(frozen=True)
class SamplingParams:
    """Validated on construction: a bad value raises `InvalidRequest`."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Each comparison is false for NaN.
        rules = (
            ("temperature", 0 <= self.temperature < math.inf, "finite and at least 0"),
            ("top_p", 0 <= self.top_p <= 1, "between 0 and 1"),
            ("top_k", isinstance(self.top_k, int) and self.top_k >= -1, "a count, or -1 or 0 for no limit"),
            ("min_p", 0 <= self.min_p <= 1, "between 0 and 1"),
            ("frequency_penalty", -2 <= self.frequency_penalty <= 2, "between -2 and 2"),
            ("presence_penalty", -2 <= self.presence_penalty <= 2, "between -2 and 2"),
            ("repetition_penalty", 0 < self.repetition_penalty < math.inf, "finite and above 0"),
        )
        for name, valid, rule in rules:
            if not valid:
                raise InvalidRequest(f"{name} must be {rule}, not {getattr(self, name):g}")
        for token, bias in self.logit_bias.items():
            if not math.isfinite(bias):
                raise InvalidRequest(f"logit_bias of token {token} must be finite, not {bias}")

    @cached_property
    def is_greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW or self.top_k == 1

    @cached_property
    def has_penalty(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)
