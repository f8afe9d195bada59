"""What a request means and which tokens answer it, in no engine's protocol."""

import itertools
from dataclasses import dataclass, field, replace


@dataclass
class Reading:
    """A Generate request as the engine understands it. The defaults are the neutral values."""

    request_id: str
    input_ids: list[int]
    stream: bool
    n: int = 1
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    logit_bias: dict[int, float] = field(default_factory=dict)
    stop: list[str] = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: bool = False
    #: A kind and its text, which is empty for "json_object" and a JSON list for "choice".
    constraint: tuple[str, str] | None = None
    rank: int | None = None

    def __post_init__(self):
        self.input_ids, self.stop = list(self.input_ids), list(self.stop)
        self.stop_token_ids = sorted(self.stop_token_ids)
        self.logit_bias = {int(token): round(bias, 4) for token, bias in self.logit_bias.items()}
        vars(self).update({name: round(value, 4) for name, value in vars(self).items() if isinstance(value, float)})

    def range_checks(self, vocab_size):
        """Pairs of what must hold and the complaint if it does not."""
        yield self.temperature >= 0, "temperature is negative"
        yield 0 <= self.top_p <= 1, "top_p is out of range"
        yield self.top_k is None or self.top_k > 0, "top_k is out of range"
        yield 0 <= self.min_p <= 1, "min_p is out of range"
        yield self.repetition_penalty > 0, "repetition_penalty is not positive"
        yield all(0 <= token < vocab_size for token in self.logit_bias), "logit_bias names an unknown token"

    def strict_checks(self):
        """What SGLang, vLLM and TokenSpeed ask besides."""
        yield self.top_p > 0, "top_p is zero"
        yield abs(self.frequency_penalty) <= 2, "frequency_penalty is out of range"
        yield abs(self.presence_penalty) <= 2, "presence_penalty is out of range"
        yield self.min_tokens <= self.max_tokens, "the minimum length exceeds the maximum"


@dataclass
class Output:
    """One choice so far. `ids` includes a stop token, and those before `start` have been streamed."""

    index: int
    ids: list[int]
    #: None, "stop", "length" or "abort".
    finish: str | None
    matched: int | str | None = None
    start: int = 0

    @property
    def delta(self):
        return self.ids[self.start :]

    @property
    def matched_stop(self):
        return {"matched_stop_str" if isinstance(self.matched, str) else "matched_token_id": self.matched}

    def between(self, start, end):
        if end >= len(self.ids):
            return replace(self, start=start)
        return Output(self.index, self.ids[:end], None, start=start)


def play(index, answer, reading, *, eos, limit, length_wins, find_stop):
    """The whole choice: the answer and EOS, over and over until something stops it."""
    tokens = [*answer, eos]
    stops = {*reading.stop_token_ids, *([] if reading.ignore_eos else [eos])}
    # Stop tokens cannot be sampled before the minimum length.
    early = itertools.cycle([token for token in tokens if token not in stops] or [eos + 1])
    ids = []
    for token in itertools.cycle(tokens):
        if len(ids) >= limit:
            break
        ids.append(next(early) if token in stops and len(ids) < reading.min_tokens else token)
        matched = ids[-1] if ids[-1] in stops else find_stop(ids, reading.stop)
        if matched is not None and not (length_wins and len(ids) == limit):
            return Output(index, ids, "stop", matched)
    return Output(index, ids, "length")


def logprob(token):
    return -(token % 8 + 1) / 8


def optional(message, name, default=None):
    return getattr(message, name) if message.HasField(name) else default


def fields(message, *names):
    return {name: getattr(message, name) for name in names}


def constraint(params):
    name = params.WhichOneof("constraint")
    return name and ({"grammar": "ebnf", "ebnf_grammar": "ebnf"}.get(name, name), getattr(params, name))
