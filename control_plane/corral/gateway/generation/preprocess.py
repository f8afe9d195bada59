"""From a typed request to token ids: the chat template, the tokenizer, and the choice of output parsers."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import msgspec

from corral.domain.errors import InvalidRequest
from corral.engines.inference import Constraint, Sampling
from corral.gateway.generation.grammar_start import empty_thought, has_closed_thought
from corral.gateway.generation.messages import count_characters, image_parts, plain_message
from corral.gateway.generation.prompts import Preprocessor, Prompt, check_choices
from corral.gateway.generation.request import Chat, GenerationRequest, SamplingFields, unsupported
from corral.gateway.generation.token_masks import with_token_masks
from corral.gateway.generation.tool_use import read_tool_use
from corral.multimodal.placeholders import expand
from corral.prompts.content import images_in
from corral.prompts.conversation import Conversation, render
from corral.prompts.parser_config import detect_parsers
from corral.prompts.parsers import harmony
from corral.prompts.parsers.base import Parser, PlainText, ToolCall
from corral.prompts.parsers.think import ThinkParser
from corral.prompts.parsers.tools import ConstrainedCallsParser, ToolParser
from corral.prompts.parsers.wrappers import Unwrapped
from corral.prompts.template import Message, TooLong

# Each choice is a request of its own to the engine. These bound the copies, over all choices.
_MAX_COPIED_TOKENS = 1 << 24
_MAX_COPIED_BIASES = 1 << 20
_CHARACTERS_PER_TOKEN = 4
_MAX_TOOLS = 10_000
# More than any tag has.
_ENDING_CHARACTERS = 256


@dataclass(frozen=True)
class PreparedRequest:
    """A request as token ids, with all that is needed to turn an engine's tokens into output."""

    preprocessor: Preprocessor
    prompts: Sequence[Prompt]
    fields: SamplingFields
    sampling: Sampling
    stream: bool
    #: Whether the output continues the prompt's text, and so keeps a first space.
    continues: bool = True
    new_parser: Callable[[], Parser] = PlainText
    #: Special tokens that the parser must see.
    markers: Collection[str] = ()
    ends_at_first_call: bool = False
    #: The id of a tool call, given its index in the choice.
    call_id: Callable[[ToolCall, int], str] = lambda call, _index: call.id

    def __post_init__(self) -> None:
        self.preprocessor.check_tokens(self.sampling.logit_bias, "logit_bias")
        self.preprocessor.check_tokens(self.sampling.stop_token_ids, "stop_token_ids")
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
    def has_closed_thoughts(self) -> bool:
        """Whether each prompt ends after a thought."""
        model, tokenizer = self.preprocessor.model, self.preprocessor.tokenizer
        tags = detect_parsers(tokenizer, model.engine_name, model.tool_parser, model.reasoning_parser).think_tags
        return all(has_closed_thought(prompt.ids, tokenizer, tags) for prompt in self.prompts)

    @property
    def eos_tokens(self) -> Sequence[int]:
        return (
            ()
            if self.sampling.ignore_eos
            else (*self.preprocessor.model.eos_tokens, *self.preprocessor.tokenizer.eos_tokens)
        )

    @property
    def hidden_tokens(self) -> Collection[int]:
        shown = [*self.markers, *self.fields.stops]
        return () if self.fields.skip_special_tokens is False else self.preprocessor.tokenizer.hidden_tokens(shown)


def preprocess(request: GenerationRequest, preprocessor: Preprocessor) -> PreparedRequest:
    if isinstance(request.input, Chat):
        return _preprocess_chat(request, request.input, preprocessor)
    sampling = _sampling(request, preprocessor, request.fields.constraint())
    prompts = preprocessor.raw_prompts(request.input, request.max_tokens)
    return PreparedRequest(preprocessor, prompts, request.fields, sampling, request.stream)


def count_tokens(chat: Chat, fields: SamplingFields, preprocessor: Preprocessor) -> int:
    tokenizer, text = preprocessor.tokenizer, _RenderedChat(chat, fields, preprocessor).prompt_text
    ids = tokenizer.encode_unbounded(text, "messages", add_special_tokens=False)
    return len(expand(ids.tolist(), preprocessor.images, tokenizer)[0] if preprocessor.images else ids)


def _preprocess_chat(request: GenerationRequest, chat: Chat, preprocessor: Preprocessor) -> PreparedRequest:
    fields, tokenizer = request.fields, preprocessor.tokenizer
    rendered = _RenderedChat(chat, fields, preprocessor)
    # A chat template writes its own special tokens.
    unexpanded = preprocessor.encode(
        rendered.prompt_text, "messages", add_special_tokens=False, asked=request.max_tokens
    )
    ids, images = expand(unexpanded, preprocessor.images, tokenizer)
    turn_ends = tokenizer.token_ids(harmony.TURN_ENDS if rendered.parsers.is_harmony and not fields.ignore_eos else ())
    return PreparedRequest(
        preprocessor,
        [Prompt(ids, preprocessor.fit(ids, "messages", request.max_tokens), None, images, unexpanded)],
        fields,
        _sampling(request, preprocessor, rendered.constraint, turn_ends),
        request.stream,
        continues=chat.continue_final_message,
        new_parser=partial(rendered.new_parser, streams=request.stream),
        markers=rendered.markers,
        ends_at_first_call=not chat.parallel_tool_calls,
        call_id=rendered.call_id,
    )


def _sampling(
    request: GenerationRequest,
    preprocessor: Preprocessor,
    constraint: Constraint | None,
    stop_tokens: Iterable[int] = (),
) -> Sampling:
    sampling = request.fields.sampling(
        preprocessor.model.sampling_defaults,
        constraint=constraint,
        logprobs=request.logprobs,
        prompt_logprobs=request.prompt_logprobs,
        prompt_logprobs_param=request.prompt_logprobs_param,
        stop_token_ids=(*(request.fields.stop_token_ids or ()), *stop_tokens),
    )
    return with_token_masks(sampling, request.fields, preprocessor)


class _RenderedChat:
    def __init__(self, chat: Chat, fields: SamplingFields, preprocessor: Preprocessor) -> None:
        self.chat, self.preprocessor, model = chat, preprocessor, preprocessor.model
        if len(chat.tools) > _MAX_TOOLS:
            message = f"The request has more than {_MAX_TOOLS} tools"
            raise InvalidRequest(message, code="context_length_exceeded", param="tools")
        self.parsers = detect_parsers(
            preprocessor.tokenizer, model.engine_name, model.tool_parser, model.reasoning_parser
        )
        self.tools = read_tool_use(chat.tools, chat.tool_choice, is_parallel=chat.parallel_tool_calls)
        self.constraint = self.tools.constrain(fields.constraint())
        # Not a cached_property: in Python 3.11 all instances share its lock, so one slow render would stop every chat.
        self._rendered = self._render()
        self._ending = self._rendered.rstrip()[-_ENDING_CHARACTERS:]
        self._opens_reasoning = self._leaves_reasoning_open()
        self._earlier_calls = sum(len(message.get("tool_calls") or ()) for message in chat.messages)

    @property
    def prompt_text(self) -> str:
        # A constraint holds from the first token, so the prompt must end where the final text begins.
        text = self._rendered
        if self.constraint and self.parsers.is_harmony and not self.chat.continue_final_message:
            text += harmony.FINAL_HEADER
        elif self.constraint and self.parsers.think_tags and self._opens_reasoning:
            text += f"\n{self.parsers.think_tags[1]}\n\n"
        elif self.constraint and self.parsers.think_tags and self._engine_awaits(self.parsers.think_tags[1]):
            text += empty_thought(self.parsers.think_tags)
        return text

    @property
    def markers(self) -> list[str]:
        if self.parsers.is_harmony:
            return [] if self.constraint else list(harmony.MARKERS)
        of_tools = self.parsers.tools.markers if self.parsers.tools and self.tools.callable else []
        return [*of_tools, *(self.parsers.think_tags or ()), *self.parsers.text_markers]

    def new_parser(self, *, streams: bool) -> Parser:
        parser, wrappers = self._new_inner_parser(streams=streams), self.parsers.text_wrappers
        return Unwrapped(wrappers, parser) if wrappers and not self.constraint else parser

    def _new_inner_parser(self, *, streams: bool) -> Parser:
        parsers, names = self.parsers, self.tools.callable
        parser: Parser = PlainText()
        if self.constraint:
            parser = ConstrainedCallsParser(self.tools.read_constrained, names, streams=streams) if names else parser
        elif parsers.is_harmony:
            return harmony.HarmonyParser(names, in_body=self.chat.continue_final_message, streams=streams)
        elif parsers.tools and names:
            parser = ToolParser(parsers.tools, names, streams=streams)
        if parsers.think_tags is None or not self.chat.separate_reasoning:
            return parser
        is_fresh = not self.chat.continue_final_message and not self._ending.endswith(parsers.think_tags[1])
        is_open = self._opens_reasoning or (
            parsers.always_thinks and is_fresh and self.chat.messages[-1]["role"] != "tool"
        )
        return ThinkParser(parsers.think_tags, parser, is_open=is_open and not self.constraint)

    def call_id(self, call: ToolCall, index: int) -> str:
        return self.parsers.tools.id_of(call, self._earlier_calls + index) if self.parsers.tools else call.id

    def _engine_awaits(self, closer: str) -> bool:
        """Whether a new turn needs a thought's end before the engine will constrain it."""
        is_new_turn = self.chat.add_generation_prompt and not self.chat.continue_final_message
        return self.preprocessor.model.deferred_grammars == "all" and is_new_turn and not self._ending.endswith(closer)

    def _leaves_reasoning_open(self) -> bool:
        if self.parsers.think_tags is None:
            return False
        opener, closer = self.parsers.think_tags
        begun = str(self.chat.messages[-1].get("content")) if self.chat.continue_final_message else ""
        return self._ending.endswith(opener) or (begun.lstrip().startswith(opener) and closer not in begun)

    def _render(self) -> str:
        chat = self.chat
        messages = [plain_message(message, f"messages[{index}]") for index, message in enumerate(chat.messages)]
        self.preprocessor.check_characters(sum(map(count_characters, messages)), "messages")
        conversation = Conversation(
            messages,
            self.tools.offered,
            chat.template_variables,
            add_generation_prompt=chat.add_generation_prompt,
            continues_last_message=chat.continue_final_message,
            image_text=self._image_text(messages) if images_in(messages) else None,
        )
        template = self.preprocessor.tokenizer.template(
            for_tools=bool(conversation.tools), for_images=bool(conversation.image_text)
        )
        try:
            return render(conversation, template, self.parsers.tools, limit := self.preprocessor.max_characters)
        except TooLong:
            raise self.preprocessor.too_long(f"The prompt has more than {limit} characters", "messages") from None

    def _image_text(self, messages: list[Message]) -> str:
        """An image's placeholder. The client's text must not contain it, or an image would be put there."""
        if not self.preprocessor.images:
            raise unsupported(image_parts(self.chat.messages)[0].place, "An image")
        marks = self.preprocessor.images[0].special_tokens
        texts = {f"messages[{index}]": message for index, message in enumerate(messages)}
        others = {"tools": self.tools.offered, "chat_template_kwargs": self.chat.template_variables}
        for place, given in (texts | others).items():
            if marks.placeholder.encode() in msgspec.json.encode(given):
                message = f"The text of {place} contains {marks.placeholder}, which this model keeps for images"
                raise InvalidRequest(f"{message}: remove it, as each image part gets one of its own", param=place)
        return marks.in_template
