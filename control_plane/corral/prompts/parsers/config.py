"""Choosing a model's parsers from its chat template, its vocabulary and its name."""

from dataclasses import dataclass

from corral.prompts.parsers.tool_formats import TOOL_FORMATS, ToolFormat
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


def detect_parsers(
    tokenizer: Tokenizer, name: str, tool_parser: str | None, reasoning_parser: str | None
) -> ParserConfig:
    reasoning = reasoning_parser or _guess_reasoning(tokenizer, name.lower())
    if reasoning == "harmony" or tool_parser == "harmony":
        return ParserConfig(None, is_harmony=True)
    tools = TOOL_FORMATS.get(tool_parser or _guess_tools(tokenizer, name.lower()))
    return ParserConfig(tools, THINK_TAGS.get(reasoning), always_thinks=reasoning == "deepseek_r1")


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
