"""One choice of an answer: from an engine's tokens to what the client sees."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

from corral.engines.base import Unsupported
from corral.engines.generation import Finish, Logprob, Tokens
from corral.gateway.generating.prompts import Prompt
from corral.gateway.generating.task import Task
from corral.prompts.parsing.base import Parsed
from corral.prompts.stops import StopMatcher


@dataclass(slots=True)
class Delta(Parsed):
    """What is new in a choice."""

    ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: Sequence[Logprob] = ()
    is_first: bool = False


def joined(deltas: Sequence[Delta]) -> Delta:
    return Delta(
        "".join(delta.reasoning for delta in deltas),
        "".join(delta.text for delta in deltas),
        list(chain.from_iterable(delta.calls for delta in deltas)),
        list(chain.from_iterable(delta.ids for delta in deltas)),
        list(chain.from_iterable(delta.logprobs for delta in deltas)),
        deltas[0].prompt_logprobs,
        is_first=True,
    )


class Choice:
    def __init__(self, task: Task, index: int, prompt: Prompt) -> None:
        self.index = index
        self.prompt = prompt
        self.tokens = 0
        #: All that engines have generated for it.
        self.ids: list[int] = []
        self.cached_tokens = 0
        #: Up to the last that added to the reasoning.
        self.reasoning_tokens = 0
        self.calls = 0
        #: "stop" or "length", once it has ended.
        self.finish_reason: str | None = None
        self.matched_stop: int | str | None = None
        self._task = task
        self._detokenizer = task.reader.tokenizer.detokenizer(prompt.ids if task.continues else (), task.hidden_tokens)
        self._stops = StopMatcher(task.fields.stops)
        self._parser = task.new_parser()
        self._end_tokens = {*task.eos_tokens, *task.sampling.stop_token_ids}
        self._last_token: int | None = None
        self._has_begun = False
        #: Tokens from earlier workers, which the present one has in its prompt.
        self._inherited = 0

    def resume(self) -> Finish | None:
        """Before each worker starts on it. Returns the end, if the last worker had sent all but that."""
        self._inherited = len(self.ids)
        if self.finish_reason or not self.ids:
            return None
        if self._last_token in self._end_tokens:
            return Finish("stop", 0)
        return Finish("length", 0) if self.tokens == self.prompt.max_tokens else None

    def read(self, event: Tokens | Finish) -> Delta:
        """If this sets `finish_reason` before the engine's Finish, the engine must be stopped."""
        delta, self._has_begun = Delta(is_first=not self._has_begun), True
        if event.cached_tokens > self.cached_tokens and not self._inherited:
            self.cached_tokens = event.cached_tokens
        if isinstance(event, Finish):
            self._read_finish(event, delta)
            return delta
        sampling = self._task.sampling
        if sampling.logprobs is not None:
            if len(event.logprobs) < len(event.ids) or (
                sampling.prompt_logprobs and delta.is_first and not event.prompt_logprobs
            ):
                raise Unsupported(
                    "The engine sent no logprobs; it may need a flag at launch for them", param="logprobs"
                )
            delta.prompt_logprobs = [_likeliest(entry, sampling.logprobs) for entry in event.prompt_logprobs]
        for position, token in enumerate(event.ids):
            if self._last_token in self._end_tokens:
                # The engine has not taken it for an end, as some don't under ignore_eos.
                self._end("stop", self._last_token, delta)
            elif self.tokens == self.prompt.max_tokens:
                self._end("length", None, delta)
            elif self._read_token(token, delta) and sampling.logprobs is not None:
                delta.logprobs.append(_likeliest(event.logprobs[position], sampling.logprobs))
            if self.finish_reason:
                break
        return delta

    def _read_token(self, token: int, delta: Delta) -> bool:
        """Whether it is part of the answer."""
        self.tokens += 1
        self._last_token = token
        self.ids.append(token)
        if token in self._end_tokens and not self._task.keeps_stop:
            return False
        delta.ids.append(token)
        self._read_text(self._detokenizer.push(token), delta)
        return True

    def _read_text(self, text: str, delta: Delta) -> None:
        stop = None
        if self.tokens > self._task.sampling.min_tokens:
            text, stop, _ = self._stops.push(text)
        calls_before, reasoning_before = len(delta.calls), len(delta.reasoning)
        self._parser.push(text + stop if stop and self._task.keeps_stop else text, delta)
        if len(delta.reasoning) > reasoning_before:
            self.reasoning_tokens = self.tokens
        self.calls += len(delta.calls) - calls_before
        if stop or (self.calls and self._task.ends_at_first_call):
            self._close("stop", stop, delta)

    def _read_finish(self, finish: Finish, delta: Delta) -> None:
        # vLLM gives only its last chunk's count, and an engine that withholds the stop token still counts it.
        self.tokens = max(self.tokens, self._inherited + finish.completion_tokens)
        if self._last_token in self._end_tokens:
            self._end("stop", self._last_token, delta)
        elif finish.reason == "stop" and finish.matched_stop is None:
            self._end("stop", next(iter(self._task.eos_tokens), None), delta)
        else:
            self._end(finish.reason, finish.matched_stop, delta)

    def _end(self, reason: str, matched: int | str | None, delta: Delta) -> None:
        self._read_text(self._detokenizer.flush(), delta)
        if not self.finish_reason:
            self._close(reason, matched, delta, self._stops.flush())

    def _close(self, reason: str, matched: int | str | None, delta: Delta, rest: str = "") -> None:
        calls_before = len(delta.calls)
        self._parser.push(rest, delta)
        self._parser.finish(delta)
        if self._task.ends_at_first_call:
            del delta.calls[1:]
        self.calls += len(delta.calls) - calls_before
        self.finish_reason, self.matched_stop = reason, matched


def _likeliest(entry: Logprob, count: int) -> Logprob:
    """Some engines add the chosen token to the alternatives, first or last."""
    return entry._replace(alternatives=sorted(dict(entry.alternatives).items(), key=lambda pair: -pair[1])[:count])


def count_prompts(choices: Sequence[Choice], n: int) -> tuple[int, int]:
    """Their tokens, and how many were cached. A prompt counts once, though it has `n` choices."""
    firsts = choices[::n]
    return sum(len(choice.prompt.ids) for choice in firsts), sum(choice.cached_tokens for choice in firsts)
