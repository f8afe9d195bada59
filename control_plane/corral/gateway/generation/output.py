"""From an engine's tokens to typed deltas: detokenizing, stop strings, reasoning and tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Protocol, TypeVar

from corral.domain.engine_errors import Unsupported
from corral.engines.inference import Finish, Logprob, Tokens
from corral.gateway.generation.preprocess import PreparedRequest
from corral.gateway.generation.prompts import Prompt
from corral.prompts.parsers.base import Parsed
from corral.prompts.stops import StopMatcher


@dataclass(slots=True)
class Delta(Parsed):
    """What is new in a choice."""

    ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: Sequence[Logprob] = ()
    is_first: bool = False


def joined(deltas: Sequence[Delta]) -> Delta:
    """For a response that is not streamed, whose calls come whole."""
    return Delta(
        "".join(delta.reasoning for delta in deltas),
        "".join(delta.text for delta in deltas),
        list(chain.from_iterable(delta.calls for delta in deltas)),
        list(chain.from_iterable(delta.ids for delta in deltas)),
        list(chain.from_iterable(delta.logprobs for delta in deltas)),
        deltas[0].prompt_logprobs,
        is_first=True,
    )


class ChoiceState:
    """A choice's counts, and how it ended."""

    def __init__(self, prompt_tokens: int = 0) -> None:
        self.prompt_tokens = prompt_tokens
        self.tokens = self.cached_tokens = 0
        #: "stop" or "length", once it has ended.
        self.finish_reason: str | None = None
        self.matched_stop: int | str | None = None


class Choice(ChoiceState):
    def __init__(self, request: PreparedRequest, index: int, prompt: Prompt) -> None:
        super().__init__(len(prompt.ids))
        self.index = index
        self.prompt = prompt
        #: All that engines have generated for it.
        self.ids: list[int] = []
        #: The tokens up to the last that added to the reasoning.
        self.reasoning_tokens = 0
        #: Whether a tool call has been finished.
        self.has_calls = False
        self._request = request
        self._detokenizer = request.preprocessor.tokenizer.detokenizer(
            prompt.ids if request.continues else (), request.hidden_tokens
        )
        self._stops = StopMatcher(request.fields.stops)
        self._parser = request.new_parser()
        self._end_tokens = {*request.eos_tokens, *request.sampling.stop_token_ids}
        self._last_token: int | None = None
        self._has_begun = False
        #: Tokens from earlier workers, which the present one has in its prompt.
        self._inherited = 0

    def resume(self) -> Finish | None:
        """Call before each worker starts on it. Returns a Finish if the last worker had sent every token."""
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
        sampling = self._request.sampling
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
        """Returns whether the client gets it."""
        self.tokens += 1
        self._last_token = token
        self.ids.append(token)
        if token in self._end_tokens and not self._request.keeps_stop:
            return False
        delta.ids.append(token)
        self._read_text(self._detokenizer.push(token), delta)
        return True

    def _read_text(self, text: str, delta: Delta) -> None:
        stop = None
        if self.tokens > self._request.sampling.min_tokens:
            text, stop, _ = self._stops.push(text)
        reasoning_before = len(delta.reasoning)
        self._parser.push(text + stop if stop and self._request.keeps_stop else text, delta)
        if len(delta.reasoning) > reasoning_before:
            self.reasoning_tokens = self.tokens
        if delta.calls:
            self._record_calls(delta)
        if stop or (self.has_calls and self._request.ends_at_first_call):
            self._close("stop", stop, delta)

    def _read_finish(self, finish: Finish, delta: Delta) -> None:
        # vLLM gives only its last chunk's count, and an engine that withholds the stop token still counts it.
        self.tokens = max(self.tokens, self._inherited + finish.completion_tokens)
        if self._last_token in self._end_tokens:
            self._end("stop", self._last_token, delta)
        elif finish.reason == "stop" and finish.matched_stop is None:
            self._end("stop", next(iter(self._request.eos_tokens), None), delta)
        else:
            self._end(finish.reason, finish.matched_stop, delta)

    def _end(self, reason: str, matched: int | str | None, delta: Delta) -> None:
        rest = self._detokenizer.flush()
        # The first bytes of a character decode to U+FFFD, which the model did not write.
        if rest.endswith("\ufffd") and self._request.preprocessor.tokenizer.ends_inside_character(self.ids):
            rest = rest.rstrip("\ufffd")
        self._read_text(rest, delta)
        if not self.finish_reason:
            self._close(reason, matched, delta, self._stops.flush())

    def _close(self, reason: str, matched: int | str | None, delta: Delta, rest: str = "") -> None:
        self._parser.push(rest, delta)
        self._parser.finish(delta)
        self._record_calls(delta)
        self.finish_reason, self.matched_stop = reason, matched

    def _record_calls(self, delta: Delta) -> None:
        if finished := [index for index, call in enumerate(delta.calls) if call.is_last]:
            self.has_calls = True
            if self._request.ends_at_first_call:
                del delta.calls[finished[0] + 1 :]


C_contra = TypeVar("C_contra", bound=ChoiceState, contravariant=True)


class Encoder(Protocol[C_contra]):
    """Writes deltas in one API's form: `opening`, `chunk` and `closing` for a stream, and else `whole`."""

    id: str

    def opening(self, choices: Sequence[C_contra]) -> bytes: ...

    def chunk(self, choice: C_contra, delta: Delta) -> bytes: ...

    def closing(self, choices: Sequence[C_contra]) -> bytes: ...

    def whole(self, choices: Sequence[C_contra], outputs: Sequence[Delta]) -> Any: ...


def _likeliest(entry: Logprob, count: int) -> Logprob:
    """Some engines add the chosen token to the alternatives, first or last."""
    return entry._replace(alternatives=sorted(dict(entry.alternatives).items(), key=lambda pair: -pair[1])[:count])


def count_prompts(choices: Sequence[Choice], n: int) -> tuple[int, int]:
    """Their tokens, and how many were cached. A prompt counts once, though it has `n` choices."""
    firsts = choices[::n]
    return sum(choice.prompt_tokens for choice in firsts), sum(choice.cached_tokens for choice in firsts)
