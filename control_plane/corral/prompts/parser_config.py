"""Choosing a model's parsers from its chat template, its vocabulary and its name."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from weakref import WeakKeyDictionary

from corral.domain.errors import InvalidRequest
from corral.prompts.capabilities import detect_capabilities
from corral.prompts.derivation import derive_format, reads_own_calls
from corral.prompts.parsers.grammar import TAG
from corral.prompts.parsers.harmony import HarmonyParser
from corral.prompts.parsers.tool_formats import TOOL_FORMATS, ToolFormat
from corral.prompts.parsers.tools import ToolParser
from corral.prompts.probes import text_wrappers, think_tags, written_calls
from corral.prompts.template import ChatTemplate
from corral.prompts.tokenizer import Tokenizer

_THINK = ("<think>", "</think>")
THINK_TAGS = {
    "qwen3": _THINK,
    "deepseek_r1": _THINK,
    "kimi": ("◁think▷", "◁/think▷"),
    "mistral": ("[THINK]", "[/THINK]"),
}
# The template is checked before the name, since it also identifies a fine-tune that was renamed.
_BY_TEMPLATE = ("qwen", "mistral", "deepseek", "kimik2", "pythonic", "llama")
_TOOLS_BY_NAME = {
    "qwen": "qwen",
    "qwq": "qwen",
    "hermes": "qwen",
    "mistral": "mistral",
    "mixtral": "mistral",
    "ministral": "mistral",
    "deepseek": "deepseek",
    "kimi": "kimik2",
    "llama-4": "pythonic",
    "llama4": "pythonic",
    "llama": "llama",
}
_REASONING_BY_NAME = {"deepseek-r1": "deepseek_r1", "qwen3": "qwen3", "qwq": "qwen3", "gpt-oss": "harmony"}


@dataclass(frozen=True)
class ParserConfig:
    """The formats of a model's tool calls and reasoning."""

    tools: ToolFormat | None
    think_tags: tuple[str, str] | None = None
    #: Whether it reasons from its first token, even if the prompt has no opening tag.
    always_thinks: bool = False
    is_harmony: bool = False
    text_wrappers: tuple[str, ...] = ()
    #: Whether `tools` has read back the calls that the template writes. None if the template writes none.
    is_proven: bool | None = None

    @property
    def text_markers(self) -> list[str]:
        """The tags around thoughts and text. They may be special tokens, which the parsers must see."""
        return [tag for text in (*(self.think_tags or ()), *self.text_wrappers) for tag in re.findall(TAG, text)]

    @property
    def tool_format_name(self) -> str:
        if self.tools is None:
            return "harmony" if self.is_harmony else "none"
        return next((name for name, known in TOOL_FORMATS.items() if known is self.tools), "derived")


#: By tokenizer, so that an entry ends with it. Probing takes some dozens of renderings.
_DETECTED: WeakKeyDictionary[Tokenizer, dict[tuple[str, str | None, str | None], ParserConfig]] = WeakKeyDictionary()


def detect_parsers(
    tokenizer: Tokenizer, name: str, tool_parser: str | None, reasoning_parser: str | None
) -> ParserConfig:
    known, key = _DETECTED.setdefault(tokenizer, {}), (name, tool_parser, reasoning_parser)
    if key not in known:
        known[key] = _detect(tokenizer, name.lower(), tool_parser, reasoning_parser)
    return known[key]


def _detect(tokenizer: Tokenizer, name: str, tool_parser: str | None, reasoning_parser: str | None) -> ParserConfig:
    reasoning = reasoning_parser or _guess_reasoning(tokenizer, name)
    if reasoning == "harmony" or tool_parser == "harmony":
        return ParserConfig(None, is_harmony=True, is_proven=_proves_harmony(tokenizer))
    named, tags = TOOL_FORMATS.get(tool_parser or _guess_tools(tokenizer, name)), THINK_TAGS.get(reasoning)
    config = ParserConfig(named, tags, always_thinks=reasoning == "deepseek_r1")
    try:
        template = tokenizer.template(for_tools=True)
    except InvalidRequest:
        return config
    found = think_tags(template) or tags or _tags_by_name(tokenizer)
    config = replace(
        config, think_tags=tags if reasoning_parser else found, text_wrappers=text_wrappers(template, found)
    )
    if named is None or detect_capabilities(template).calls is None:
        return config
    candidates = [named] if tool_parser else _candidates(tokenizer, template, named)
    proven = next((one for one in candidates if reads_own_calls(template, partial(ToolParser, one))), None)
    return replace(config, tools=proven or named, is_proven=proven is not None)


def _proves_harmony(tokenizer: Tokenizer) -> bool | None:
    with suppress(InvalidRequest):
        if detect_capabilities(template := tokenizer.template(for_tools=True)).calls:
            return reads_own_calls(template, partial(HarmonyParser, in_body=False))
    return None


def _candidates(tokenizer: Tokenizer, template: ChatTemplate, guessed: ToolFormat) -> Iterator[ToolFormat]:
    """A named format comes first, since it also knows how its models depart from their template."""
    yield guessed
    written = written_calls(template, [("probetool", {"key": "value"})]) or ""
    yield from (one for one in TOOL_FORMATS.values() if written.startswith(tuple(s.opener for s in one.syntaxes)))
    special = [tokenizer.token_bytes(token).decode() for token in tokenizer.hidden_tokens()]
    yield from filter(None, [derive_format(template, special)])


def _tags_by_name(tokenizer: Tokenizer) -> tuple[str, str] | None:
    """For a template that drops earlier thoughts, and so only looks for their end."""
    found = re.search(r"</([\w:|]*(?:think|thought|reasoning)[\w:|]*)>", tokenizer.template_text)
    return (f"<{found[1]}>", found[0]) if found else None


def _guess_tools(tokenizer: Tokenizer, name: str) -> str:
    by_template = (known for known in _BY_TEMPLATE if TOOL_FORMATS[known].syntaxes[0].opener in tokenizer.template_text)
    by_name = (known for part, known in _TOOLS_BY_NAME.items() if part in name)
    return next(by_template, None) or next(by_name, "qwen")


def _guess_reasoning(tokenizer: Tokenizer, name: str) -> str:
    def has_marker(marker: str) -> bool:
        return marker in tokenizer.template_text or tokenizer.token_id(marker) is not None

    if has_marker("<|channel|>") and has_marker("<|message|>"):
        return "harmony"
    by_name = (known for part, known in _REASONING_BY_NAME.items() if part in name)
    by_template = (known for known, (_, closer) in THINK_TAGS.items() if has_marker(closer))
    return next(by_name, None) or next(by_template, "none")
