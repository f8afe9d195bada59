"""A generating request, once its endpoint's own fields are read."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from corral.domain.errors import InvalidRequest
from corral.engines.generation import Sampling
from corral.gateway.generating.fields import SamplingFields
from corral.gateway.generating.prompts import Prompt, PromptReader, check_choices
from corral.prompts.parsing.base import Parser, PlainText

# Each choice is a request of its own to the engine. These bound the copies, over all choices.
_MAX_COPIED_TOKENS = 1 << 24
_MAX_COPIED_BIASES = 1 << 20
_CHARACTERS_PER_TOKEN = 4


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
        check_choices(choices := len(self.prompts) * self.n)
        if choices > 1:
            self._check_copies(choices)
        limit = min((prompt.max_tokens for prompt in self.prompts if prompt.max_tokens is not None), default=None)
        if limit is not None and self.sampling.min_tokens > limit:
            message = f"min_tokens is {self.sampling.min_tokens}, but the answer can have at most {limit} tokens"
            raise InvalidRequest(message, param="min_tokens")

    def _check_copies(self, choices: int) -> None:
        grammar = len(self.sampling.constraint.text) if self.sampling.constraint else 0
        tokens = self.n * sum(max(len(p.ids), len(p.text or "") // _CHARACTERS_PER_TOKEN) for p in self.prompts)
        if tokens + choices * grammar // _CHARACTERS_PER_TOKEN > _MAX_COPIED_TOKENS:
            what = f"the prompt and its grammar, and a request may have {_MAX_COPIED_TOKENS} tokens"
        elif choices * len(self.sampling.logit_bias) > _MAX_COPIED_BIASES:
            what = f"logit_bias, and a request may have {_MAX_COPIED_BIASES} entries"
        else:
            return
        message = f"Each of the {choices} choices needs its own copy of {what} in all"
        raise InvalidRequest(message, code="request_too_large", param="n")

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
