"""From a Messages request to a chat request."""

import re
from itertools import groupby
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from corral.domain.errors import InvalidRequest
from corral.gateway.generation.messages import PLACE_FIELD

Block = dict[str, Any]
Json = dict[str, Any]
#: Blocks by their place in the request.
Placed = dict[str, Block]

#: Claude Code's first line. It is not for the model, and it changes, so no two prompts would share a prefix.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


class MessagesTool(Struct):
    name: str
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class OutputFormat(Struct):
    schema: Json


class OutputConfig(Struct):
    format: OutputFormat | None = None
    effort: str | None = None


class MessagesRequest(Struct, kw_only=True):
    model: str
    messages: Annotated[list[Turn], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    system: str | list[Block] | None = None
    stream: bool | None = None
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    tools: list[MessagesTool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    mcp_servers: list[Any] | None = None
    # vLLM's additions.
    cache_salt: str | None = None
    chat_template_kwargs: Json | None = None

    @property
    def shows_thinking(self) -> bool:
        return self.thinking is not None and self.thinking.type != "disabled"

    @property
    def only_prefills(self) -> bool:
        """A client warms the cache in this way. Engines must be asked for one token, which is not returned."""
        return self.max_tokens == 0


def to_chat(request: MessagesRequest, *, keeps_places: bool = False) -> Json:
    """With `keeps_places`, each image has its path in the client's request, for errors. Not for HTTP engines."""
    if request.mcp_servers:
        raise _unsupported("mcp_servers", "An MCP server")
    system = _BILLING_HEADER.sub("", _text(request.system or "", "system"))
    messages = [{"role": "system", "content": system}] if system else []
    # Turns of one role in a row count as one.
    for role, turns in groupby(enumerate(request.messages), key=lambda numbered: numbered[1].role):
        blocks = {
            f"messages[{number}].content[{index}]": block
            for number, turn in turns
            for index, block in enumerate(_blocks(turn))
        }
        messages += [_assistant(blocks)] if role == "assistant" else _user(role, blocks, keeps_places)
    config = request.output_config or OutputConfig()
    chat = {
        "model": request.model,
        "messages": messages,
        "max_tokens": 1 if request.only_prefills else request.max_tokens,
        "stop": request.stop_sequences or None,
        "temperature": request.temperature,
        "top_p": request.top_p,
        "top_k": request.top_k,
        "cache_salt": request.cache_salt,
        "chat_template_kwargs": request.chat_template_kwargs,
        "reasoning_effort": "high" if config.effort in ("max", "xhigh") else config.effort,
        **_tool_fields(request.tools or [], request.tool_choice),
    }
    if wanted := config.format or request.output_format:
        chat["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": wanted.schema}}
    if request.messages[-1].role == "assistant" and "tool_calls" not in messages[-1]:
        chat |= {"continue_final_message": True, "add_generation_prompt": False}
    return {name: value for name, value in chat.items() if value is not None}


def _blocks(turn: Turn) -> list[Block]:
    return [{"type": "text", "text": turn.content}] if isinstance(turn.content, str) else turn.content


def _tool_fields(tools: list[MessagesTool], choice: ToolChoice | None) -> Json:
    functions = []
    for index, tool in enumerate(tools):
        if tool.type not in (None, "custom"):
            raise _unsupported(f"tools[{index}]", f"A tool of type {tool.type[:40]!r}")
        if tool.input_schema is None:
            raise InvalidRequest(f"tools[{index}] needs an input_schema", param=f"tools[{index}]")
        described = {"description": tool.description} if tool.description else {}
        functions.append(
            {"type": "function", "function": {"name": tool.name, **described, "parameters": tool.input_schema}}
        )
    if choice is None or (not tools and choice.type in ("auto", "none")):
        return {"tools": functions or None}
    named = {"type": "function", "function": {"name": choice.name}}
    return {
        "tools": functions,
        "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
        "parallel_tool_calls": False if choice.disable_parallel_tool_use else None,
    }


def _assistant(blocks: Placed) -> Json:
    texts, thoughts, calls = [], [], []
    for place, block in blocks.items():
        match block:
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
                function = {"name": name, "arguments": msgspec.json.encode(arguments).decode()}
                calls.append({"id": call_id, "type": "function", "function": function})
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "redacted_thinking"}:
                pass
            case _:
                texts.append(_block_text(block, place))
    message = {"role": "assistant", "content": "\n".join(texts)}
    return (
        message
        | ({"reasoning_content": "\n".join(thoughts)} if thoughts else {})
        | ({"tool_calls": calls} if calls else {})
    )


def _user(role: str, blocks: Placed, keeps_places: bool) -> list[Json]:
    """A message for each tool result, then one for the rest, which takes the results' images too."""
    results, parts = [], []
    for at, block in blocks.items():
        match block:
            case {"type": "tool_result", "tool_use_id": str(call_id)}:
                content = block.get("content") or ""
                inner = (
                    [_part(one, f"{at}.content[{index}]", keeps_places) for index, one in enumerate(content)]
                    if isinstance(content, list)
                    else [_part({"type": "text", "text": content}, at, keeps_places)]
                )
                text = "\n".join(part["text"] for part in inner if "text" in part)
                results.append(
                    {
                        "role": "tool",
                        "tool_call_id": call_id,
                        "content": f"Error: {text}" if block.get("is_error") else text,
                    }
                )
                parts += [part for part in inner if "text" not in part]
            case _:
                parts.append(_part(block, at, keeps_places))
    if results and not parts:
        return results
    is_text = all("text" in part for part in parts)
    return [*results, {"role": role, "content": "\n".join(part["text"] for part in parts) if is_text else parts}]


def _part(block: Any, place: str, keeps_place: bool) -> Json:
    match block:
        case {"type": "image", "source": {"type": "base64", "media_type": str(media_type), "data": str(data)}}:
            url = f"data:{media_type};base64,{data}"
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            pass
        case {"type": "image"}:
            message = f"The image in {place} needs a source of type base64, with media_type and data, or of type url"
            raise InvalidRequest(message, code="invalid_image", param=place)
        case _:
            return {"type": "text", "text": _block_text(block, place)}
    return {"type": "image_url", "image_url": {"url": url}} | ({PLACE_FIELD: place} if keeps_place else {})


def _text(content: str | list[Block], place: str) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(_block_text(block, f"{place}[{index}]") for index, block in enumerate(content))


def _block_text(block: Any, place: str) -> str:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return _with_heading(block, text)
        case {"type": "tool_reference", "tool_name": str(name)}:  # every tool is in the prompt, deferred or not
            return f"The tool {name} is available."
        case {"type": "search_result", "title": str(title), "source": str(source), "content": list(content)}:
            return f"{title} ({source})\n{_text(content, f'{place}.content')}"
        case {"type": "document", "source": {"type": "content", "content": str() | list() as content}}:
            return _with_heading(block, _text(content, f"{place}.source.content"))
        case {"type": str(kind)} if kind not in ("text", "image", "tool_use", "tool_result", "thinking"):
            raise _unsupported(place, f"This {kind[:40]!r} block")
    raise InvalidRequest(f"{place} is not a valid content block in this place", param=place)


def _with_heading(document: Block, text: str) -> str:
    return "\n".join([*(str(document[name]) for name in ("title", "context") if document.get(name)), text])


def _unsupported(param: str, what: str) -> InvalidRequest:
    return InvalidRequest(f"{param}: {what} is not supported", code="unsupported_parameter", param=param)
