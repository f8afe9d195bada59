"""What one request did, as a flat mapping of fields. Times, random ids, JSON spacing and chunking are left out."""

import json
import re

_VOLATILE = {"created", "request_id", "e2e_latency"}
_JOINED = {"content", "reasoning_content", "text", "arguments", "thinking", "partial_json"}
_JSON_TEXT = {"arguments", "partial_json"}


def outcome(response, engine):
    text, content_type = response.content.decode(), response.headers["content-type"].partition(";")[0]
    if content_type == "text/event-stream":
        body = _gather([line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")])
    else:
        body = json.loads(text)
    if isinstance(body, list):
        body = {"listed": len(body), **body[0]} if len(body) == 1 else {"list": body}
    # One entry for each choice, however many requests asked for them.
    readings = [reading for reading in engine.seen for _ in range(reading["n"])]
    readings += [{"input_ids": list(request.tokenized.input_ids)} for request in engine.embedded]
    readings = [_legible(reading, engine.tokenizer) for reading in readings]
    readings.sort(key=lambda reading: reading["prompt"])
    whole = {"status": response.status_code, "content_type": content_type, "engine": readings, **body}
    return dict(_flatten("", whole))


def _legible(reading, tokenizer):
    reading = dict(reading)
    reading["prompt"] = tokenizer.decode(reading.pop("input_ids"), skip_special_tokens=False)
    if reading.get("constraint"):
        kind, text = reading["constraint"]
        reading["constraint"] = {kind: json.loads(text) if kind in ("json_schema", "structural_tag") else text}
    return reading


def _gather(events):
    """Put a stream together as a client does."""
    whole = {"done": events[-1] == "[DONE]"}
    for event in map(json.loads, events[:-1] if whole["done"] else events):
        if "meta_info" in event:  # /generate repeats the answer so far
            whole |= event
        elif "type" in event:
            _add_message_event(whole, event)
        else:
            _merge(whole, event)
    return whole


def _add_message_event(whole, event):
    kind = event.pop("type")
    if kind != "content_block_delta":
        whole["events"] = f"{whole.get('events', '')} {kind}".strip()
    if kind == "message_start":
        whole |= event["message"]
    elif kind == "message_delta":
        _merge(whole, {**event["delta"], "usage": event["usage"]})
    elif kind == "content_block_start":
        whole["content"].append(event["content_block"])
    elif kind == "content_block_delta":
        del event["delta"]["type"]
        _merge(whole["content"][event["index"]], event["delta"])
    elif kind == "error":
        whole |= event


def _merge(whole, part):
    for name, value in part.items():
        if isinstance(value, dict):
            _merge(whole.setdefault(name, {}), value)
        elif name in ("choices", "tool_calls"):
            for item in value or ():
                _merge(whole.setdefault(name, {}).setdefault(item["index"], {}), item)
        elif isinstance(value, list) or (name in _JOINED and value):
            whole[name] = whole[name] + value if name in whole else value
        elif value is not None and name not in _JOINED:
            whole[name] = value


def _flatten(path, value):
    """A null, an empty list and a missing field are the same."""
    name = path.rpartition(".")[2]
    if value is None or value == [] or name in _VOLATILE:
        return
    if isinstance(value, list) and isinstance(value[0], dict):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flatten(f"{path}.{key}" if path else key, item)
    elif name == "id":
        yield path, re.sub(r"^([a-z]+[-_])?[\w-]{9,}$", r"\1…", value)
    elif name in _JSON_TEXT:
        yield path, _parsed(value)
    else:
        yield path, value


def _parsed(text):
    try:
        return json.loads(text)
    except ValueError:
        return text
