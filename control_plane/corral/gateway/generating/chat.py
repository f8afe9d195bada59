"""/v1/chat/completions"""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

from corral.domain.errors import InvalidRequest
from corral.gateway.generating.fields import (
    OPENAI_REFUSALS,
    Alternatives,
    OpenAiFields,
    TokenCount,
    refuse_fields,
    unsupported,
)
from corral.gateway.generating.messages import count_characters, image_parts, plain_message
from corral.gateway.generating.openai_writers import ChatWriter
from corral.gateway.generating.prompts import Prompt, PromptReader
from corral.gateway.generating.task import Task
from corral.gateway.generating.tool_use import Tool, read_tool_use
from corral.gateway.request import decode_body
from corral.prompts.content import images_in
from corral.prompts.conversation import Conversation, render
from corral.prompts.images.placing import expand
from corral.prompts.parsing import harmony
from corral.prompts.parsing.base import Parser, PlainText, ToolCall
from corral.prompts.parsing.choosing import find_habits
from corral.prompts.parsing.think import ThinkParser
from corral.prompts.parsing.tools import ToolParser, WholeAnswerParser
from corral.prompts.template import Message, TooLong

_REFUSALS = {**OPENAI_REFUSALS, "echo": (False,)}
_MAX_TOOLS = 10_000
# More than any tag has.
_ENDING_CHARACTERS = 256


class ChatRequest(OpenAiFields):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    tools: list[Tool] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    separate_reasoning: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


def prepare(body: bytes, reader: PromptReader) -> tuple[Task, ChatWriter]:
    chat = _Chat(body, reader)
    fields = chat.fields
    asked = fields.max_completion_tokens or fields.max_tokens
    # A chat template writes its own special tokens.
    unexpanded = reader.encode(chat.prompt_text, "messages", add_special_tokens=False, asked=asked)
    ids, images = expand(unexpanded, reader.images, reader.tokenizer)
    if fields.top_logprobs and not fields.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true", param="top_logprobs")
    turn_ends = reader.tokenizer.token_ids(
        harmony.TURN_ENDS if chat.habits.is_harmony and not fields.ignore_eos else ()
    )
    sampling = fields.sampling(
        reader.model.sampling_defaults,
        constraint=chat.constraint,
        logprobs=(fields.top_logprobs or 0) if fields.logprobs else None,
        stop_token_ids=(*(fields.stop_token_ids or ()), *turn_ends),
    )
    max_tokens = reader.fit(ids, "messages", asked)
    prompt = Prompt(ids, max_tokens, None, images, unexpanded)
    task = Task(
        reader,
        [prompt],
        fields,
        sampling,
        bool(fields.stream),
        continues=bool(fields.continue_final_message),
        new_parser=chat.new_parser,
        markers=chat.markers,
        ends_at_first_call=not chat.tools.is_parallel,
    )
    return task, ChatWriter(task, fields.stream_options, chat.call_id)


def count_tokens(body: bytes, reader: PromptReader) -> int:
    ids = reader.tokenizer.encode_unbounded(_Chat(body, reader).prompt_text, "messages", add_special_tokens=False)
    return len(expand(ids.tolist(), reader.images, reader.tokenizer)[0] if reader.images else ids)


class _Chat:
    def __init__(self, body: bytes, reader: PromptReader) -> None:
        refuse_fields(body, _REFUSALS)
        fields, model = decode_body(body, ChatRequest), reader.model
        self.fields, self.reader = fields, reader
        if len(fields.tools or ()) > _MAX_TOOLS:
            message = f"The request has more than {_MAX_TOOLS} tools"
            raise InvalidRequest(message, code="context_length_exceeded", param="tools")
        self.habits = find_habits(reader.tokenizer, model.engine_name, model.tool_parser, model.reasoning_parser)
        self.tools = read_tool_use(
            fields.tools or [], fields.tool_choice, is_parallel=fields.parallel_tool_calls is not False
        )
        self.constraint = self.tools.constrain(fields.constraint())
        # Not a cached_property: in Python 3.11 all instances share its lock, so one slow render would stop every chat.
        self._rendered = self._render()
        self._ending = self._rendered.rstrip()[-_ENDING_CHARACTERS:]
        self._opens_thought = self._leaves_thought_open()
        self._earlier_calls = sum(len(message.get("tool_calls") or ()) for message in fields.messages)

    @property
    def prompt_text(self) -> str:
        # A constraint holds from the first token, so the prompt must end where the answer itself begins.
        text = self._rendered
        if self.constraint and self.habits.is_harmony and not self.fields.continue_final_message:
            text += harmony.FINAL_HEADER
        elif self.constraint and self.habits.think_tags and self._opens_thought:
            text += f"\n{self.habits.think_tags[1]}\n\n"
        return text

    @property
    def markers(self) -> list[str]:
        if self.habits.is_harmony:
            return [] if self.constraint else list(harmony.MARKERS)
        of_tools = self.habits.tools.markers if self.habits.tools and self.tools.callable else []
        return [*of_tools, *(self.habits.think_tags or ())]

    def new_parser(self) -> Parser:
        habits, names = self.habits, self.tools.callable
        parser: Parser = PlainText()
        if self.constraint:
            parser = WholeAnswerParser(self.tools.read_constrained, names) if names else parser
        elif habits.is_harmony:
            return harmony.HarmonyParser(names, in_body=bool(self.fields.continue_final_message))
        elif habits.tools and names:
            parser = ToolParser(habits.tools, names)
        if habits.think_tags is None or self.fields.separate_reasoning is False:
            return parser
        is_fresh = not self.fields.continue_final_message and not self._ending.endswith(habits.think_tags[1])
        is_open = self._opens_thought or (
            habits.always_thinks and is_fresh and self.fields.messages[-1]["role"] != "tool"
        )
        return ThinkParser(habits.think_tags, parser, is_open=is_open and not self.constraint)

    def call_id(self, call: ToolCall, index: int) -> str:
        return self.habits.tools.id_of(call, self._earlier_calls + index) if self.habits.tools else call.id

    def _leaves_thought_open(self) -> bool:
        if self.habits.think_tags is None:
            return False
        opener, closer = self.habits.think_tags
        begun = str(self.fields.messages[-1].get("content")) if self.fields.continue_final_message else ""
        return self._ending.endswith(opener) or (begun.lstrip().startswith(opener) and closer not in begun)

    def _render(self) -> str:
        fields = self.fields
        effort = {"reasoning_effort": fields.reasoning_effort} if fields.reasoning_effort else {}
        messages = [plain_message(message, f"messages[{index}]") for index, message in enumerate(fields.messages)]
        self.reader.check_characters(sum(map(count_characters, messages)), "messages")
        conversation = Conversation(
            messages,
            self.tools.offered,
            effort | (fields.chat_template_kwargs or {}),
            add_generation_prompt=fields.add_generation_prompt is not False,
            continues_last_message=bool(fields.continue_final_message),
            image_text=self._image_text(messages) if images_in(messages) else None,
        )
        template = self.reader.tokenizer.template(
            for_tools=bool(conversation.tools), for_images=bool(conversation.image_text)
        )
        try:
            return render(conversation, template, self.habits.tools, most := self.reader.max_characters)
        except TooLong:
            raise self.reader.too_long(f"The prompt has more than {most} characters", "messages") from None

    def _image_text(self, messages: list[Message]) -> str:
        """What stands for an image in the prompt. The client's own text must not, or an image could take its place."""
        if not self.reader.images:
            raise unsupported(image_parts(self.fields.messages)[0].place, "An image")
        marks = self.reader.images[0].marks
        texts = {f"messages[{index}]": message for index, message in enumerate(messages)}
        others = {"tools": self.tools.offered, "chat_template_kwargs": self.fields.chat_template_kwargs}
        for place, given in (texts | others).items():
            if marks.placeholder.encode() in msgspec.json.encode(given):
                message = f"The text of {place} contains {marks.placeholder}, which this model keeps for images"
                raise InvalidRequest(f"{message}: remove it, as each image part gets one of its own", param=place)
        return marks.in_template
