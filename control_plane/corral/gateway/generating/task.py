"""A generating request, once its endpoint's own fields are read."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from corral.domain.errors import InvalidRequest
from corral.engines.generation import Sampling
from corral.gateway.generating.fields import SamplingFields
from corral.gateway.generating.prompts import Prompt, PromptReader
from corral.prompts.parsing.base import Parser, PlainText

_MOST_CHOICES = 256


@dataclass(frozen=True)
class Task:
    reader: PromptReader
    prompts: Sequence[Prompt]
    fields: SamplingFields
    sampling: Sampling
    stream: bool
    #: Whether the answer goes on from the prompt's text, and so keeps a first space.
    continues: bool = True
    new_parser: Callable[[], Parser] = PlainText
    #: Special tokens that the parser must see.
    markers: Collection[str] = ()
    ends_at_first_call: bool = False

    def __post_init__(self) -> None:
        self.reader.check_tokens(self.sampling.logit_bias, "logit_bias")
        self.reader.check_tokens(self.sampling.stop_token_ids, "stop_token_ids")
        if len(self.prompts) * self.n > _MOST_CHOICES:
            raise InvalidRequest(f"One request may ask for {_MOST_CHOICES} choices, over all its prompts", param="n")
        limit = min((prompt.max_tokens for prompt in self.prompts if prompt.max_tokens is not None), default=None)
        if limit is not None and self.sampling.min_tokens > limit:
            message = f"min_tokens is {self.sampling.min_tokens}, but the answer can have at most {limit} tokens"
            raise InvalidRequest(message, param="min_tokens")

    @property
    def n(self) -> int:
        return self.fields.n or 1

    @property
    def keeps_stop(self) -> bool:
        return bool(self.fields.no_stop_trim or self.fields.include_stop_str_in_output)

    @property
    def eos_tokens(self) -> Sequence[int]:
        return () if self.sampling.ignore_eos else (*self.reader.model.eos_tokens, *self.reader.tokenizer.eos_tokens)

    @property
    def hidden_tokens(self) -> Collection[int]:
        shown = [*self.markers, *self.fields.stops]
        return () if self.fields.skip_special_tokens is False else self.reader.tokenizer.hidden_tokens(shown)
