"""A check as a request to each of the routes that its model may serve."""

import base64
import io
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import msgspec

from corral.domain.checks import Check, CheckRequest
from corral.domain.workers import ServedModel

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
# Models are sure of the answer, so sound workers seldom part at a near tie.
_DEFAULT_PROMPT = "Count from one to ten, in words."
_MAX_TOKENS, _MAX_COMPARED_TOKENS = 128, 16
_TOP_LOGPROBS = 5
_IMAGE_PIXELS = 64


def prompt_of(check: Check) -> str:
    """As an operator is shown it."""
    lines = (f"{m.role}: {m.content if isinstance(m.content, str) else _text_of(m.content)}" for m in check.messages)
    return "\n".join(lines) or check.prompt or _DEFAULT_PROMPT


def has_image(check: Check) -> bool:
    parts = (part for message in check.messages if not isinstance(message.content, str) for part in message.content)
    return check.image is not None or any(part.get("type") == "image_url" for part in parts)


def requests_for(check: Check, model: ServedModel, *, needs_image: bool) -> Iterator[CheckRequest]:
    """In the order to try them. A comparison is tried without logprobs too, since not every engine gives them."""

    def request(path: str, **fields: Any) -> CheckRequest:
        return CheckRequest(check.name, model.id, path, msgspec.json.encode({"model": model.id, **fields}))

    image = check.image or (_plain_image() if needs_image and not has_image(check) else None)
    is_plain_text, prompt = not (check.messages or image), check.prompt or _DEFAULT_PROMPT
    limit = check.max_tokens or (_MAX_TOKENS if check.expect or not check.compare else _MAX_COMPARED_TOKENS)
    greedy = {"max_tokens": limit, "temperature": 0}
    if not model.only_embeds:
        messages = _messages(check, prompt, image)
        if check.compare:
            yield request(CHAT, messages=messages, **greedy, logprobs=True, top_logprobs=_TOP_LOGPROBS)
        yield request(CHAT, messages=messages, **greedy)
    if is_plain_text and not model.only_embeds:
        if check.compare:
            yield request(COMPLETIONS, prompt=prompt, **greedy, logprobs=_TOP_LOGPROBS)
        yield request(COMPLETIONS, prompt=prompt, **greedy)
    if is_plain_text and check.expect is None:
        yield request(EMBEDDINGS, input=prompt)


def with_fields(request: CheckRequest, fields: Mapping[str, str]) -> CheckRequest:
    return request._replace(body=msgspec.json.encode({**msgspec.json.decode(request.body), **fields}))


def _messages(check: Check, prompt: str, image: str | None) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = list(msgspec.to_builtins(check.messages)) or [{"role": "user", "content": prompt}]
    if image:
        last = next((message for message in reversed(messages) if message["role"] == "user"), messages[-1])
        parts = [{"type": "text", "text": last["content"]}] if isinstance(last["content"], str) else last["content"]
        last["content"] = [{"type": "image_url", "image_url": {"url": image}}, *parts]
    return messages


def _text_of(parts: tuple[dict[str, Any], ...]) -> str:
    return " ".join(str(part.get("text", "[image]")) for part in parts)


@cache
def _plain_image() -> str:
    from PIL import Image  # late, to keep start-up quick

    file = io.BytesIO()
    Image.linear_gradient("L").resize((_IMAGE_PIXELS, _IMAGE_PIXELS)).convert("RGB").save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
