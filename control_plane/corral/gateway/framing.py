"""Following an engine's event stream without parsing it."""

import re

from corral.domain.engine_errors import EngineError

_MAX_EVENT_BYTES = 16 << 20
_NEWLINE = ord("\n")
_BOUNDARIES = (b"\n\n", b"\n\r\n")
# Quotes inside JSON strings are escaped, so generated text cannot match any of these.
_FINISH = re.compile(rb'"finish_reason"\s*:\s*(?:"[^"]|\{)|"type"\s*:\s*"response\.(?:completed|incomplete|failed)"')
_TEXT = re.compile(rb'"(?:content|text|reasoning|reasoning_content|arguments|delta)": ?"[^"]')
_ROLE = re.compile(rb'"delta"\s*:\s*\{[^{}]{0,200}"role"')
_OPENING = re.compile(rb'"type"\s*:\s*"(?:response\.(?:created|queued|in_progress)|message_start|ping)"')
_DATA = re.compile(rb"^data:.*", re.MULTILINE)
_CALL = re.compile(rb'"(?:tool_calls|function_call|audio)"\s*:\s*(?:\[\s*)?\{')
_COUNT = re.compile(rb'"\w+"\s*:\s*(\d{1,9})')
_WHOLE_TEXT = re.compile(rb'"(?:content|text|reasoning|reasoning_content|arguments)": ?"((?:[^"\\]++|\\.)*+)')
_LOGPROBS = re.compile(rb'"logprobs"\s*:\s*\{')
_EVENT = re.compile(rb"^data:.*\n\r?\n", re.MULTILINE)
_CACHED_COUNT = re.compile(rb'("cached_tokens"\s*:\s*)(\d{1,9})')
_NO_DETAILS = re.compile(rb'"prompt_tokens_details"\s*:\s*null')
_ERROR_EVENT = re.compile(rb'^data: ?(\{\s*"error"\s*:\s*["{].*)', re.MULTILINE)
_ERROR_STATUS = re.compile(rb'"code"\s*:\s*([45]\d\d)\b')
_DONE = re.compile(rb"^data: ?\[DONE\]\r?$", re.MULTILINE)


def completion_tokens(body: bytes) -> int:
    return _count(body, b'"completion_tokens"', b'"output_tokens"')


def prompt_tokens(body: bytes) -> int:
    return _count(body, b'"prompt_tokens"', b'"input_tokens"')


def _count(body: bytes, name: bytes, in_responses_api: bytes) -> int:
    at = body.rfind(name)
    found = _COUNT.match(body, at if at >= 0 else max(body.rfind(in_responses_api), 0))
    return int(found[1]) if found else 0


def text_bytes(body: bytes) -> int:
    return sum(found.end(1) - found.start(1) for found in _WHOLE_TEXT.finditer(body))


def without_usage_chunk(events: bytes) -> bytes:
    """Without the chunk that has nothing but the usage."""
    return _EVENT.sub(lambda event: b"" if _is_only_usage(event[0]) else event[0], events)


def _is_only_usage(event: bytes) -> bool:
    has_output = _TEXT.search(event) or _FINISH.search(event) or _CALL.search(event) or _ROLE.search(event)
    return b'"prompt_tokens"' in event and not (has_output or _LOGPROBS.search(event) or b'"error"' in event)


def cached_tokens(body: bytes) -> int | None:
    found = _CACHED_COUNT.match(body, max(body.rfind(b'"cached_tokens"'), 0))
    return int(found[2]) if found else None


def mentions_cached_tokens(body: bytes) -> bool:
    return b'"cached_tokens"' in body or b'"prompt_tokens_details"' in body


def with_cached_tokens(body: bytes, count: int) -> bytes:
    if count:
        body = _NO_DETAILS.sub(b'"prompt_tokens_details":{"cached_tokens":0}', body)
    return _CACHED_COUNT.sub(lambda found: b"%b%d" % (found[1], count), body)


def is_preamble(events: bytes) -> bool:
    """Whether an engine may send them all before it begins: comments, a chat's role, a response's creation."""
    return all(_OPENING.search(data) or _is_only_role(data) for data in _DATA.findall(events))


def _is_only_role(data: bytes) -> bool:
    return bool(_ROLE.search(data)) and not (_TEXT.search(data) or _FINISH.search(data) or _CALL.search(data))


def error_in(events: bytes) -> tuple[int, bytes] | None:
    """The status that an error event names, or else 502, and its JSON."""
    if not (found := _ERROR_EVENT.search(events)):
        return None
    status = _ERROR_STATUS.search(found[1])
    return int(status[1]) if status else 502, found[1].rstrip()


class EventFramer:
    """Passes on whole events only, so that an error event can follow at any moment."""

    def __init__(self, choices: int) -> None:
        """With no choices to wait for, the stream may end after any event."""
        self.saw_done = False
        #: One for each piece of text. The caller replaces it with the engine's own count.
        self.tokens = 0
        self.has_usage = False
        self.error: tuple[int, bytes] | None = None
        self._unfinished = choices
        self._partial = bytearray()

    @property
    def is_complete(self) -> bool:
        # Some engines never send [DONE].
        return self.saw_done or self._unfinished <= 0

    def take_token(self, chunk: bytes) -> bool:
        """If it is one whole event, with one choice, which goes on, and no usage. It then needs no `push`.

        Most chunks are, and searching them for usage, errors and an end would double their cost.
        """
        at = chunk.find(b'"finish_reason":')
        is_token = (
            at > 0
            and chunk.startswith((b"null", b" null"), at + 16)
            and chunk.find(b"\n") == len(chunk) - 2
            and chunk[-1] == _NEWLINE
            and chunk.find(b'"finish_r', at + 16) < 0
            and b'_tokens"' not in chunk
        )
        if is_token and self.tokens and not self._partial:
            self.tokens += 1
            return True
        return False

    def push(self, chunk: bytes) -> bytes:
        if not self._partial and chunk.endswith(b"\n\n"):
            return chunk if self.take_token(chunk) else self._scan(chunk)
        searched = max(len(self._partial) - 2, 0)
        self._partial += chunk
        ends = [at + len(mark) for mark in _BOUNDARIES if (at := self._partial.rfind(mark, searched)) >= 0]
        end = max(ends, default=0)
        events = bytes(self._partial[:end])
        del self._partial[:end]
        if len(self._partial) > _MAX_EVENT_BYTES:
            raise EngineError(f"it sent an event larger than {_MAX_EVENT_BYTES >> 20} MiB")
        return self._scan(events)

    def flush(self) -> bytes:
        """What came after the last whole event. Anything but a [DONE] there may be cut short."""
        rest = bytes(self._partial)
        if _DONE.search(rest):
            self.saw_done = True
        elif rest.strip() and not self.saw_done:
            self._unfinished = 1
        return rest

    def _scan(self, events: bytes) -> bytes:
        self._unfinished -= len(_FINISH.findall(events))
        self.tokens, self.has_usage = self.tokens + len(_TEXT.findall(events)), b'_tokens"' in events
        if b'"error"' in events:
            self.error = error_in(events)
        if b"[DONE]" in events and _DONE.search(events):
            self.saw_done = True
        return events
