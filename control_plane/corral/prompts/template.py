"""Chat templates. They come with models from anywhere, so they run in a sandbox."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from corral.domain.errors import InvalidRequest
from corral.prompts.bundle import TokenizerError

Message = dict[str, Any]


class _GenerationTag(Extension):
    """Some templates mark the assistant's turns for training. Here the tag stands for its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


_SANDBOX = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
)
_SANDBOX.filters["tojson"] = _to_json
_SANDBOX.globals.update(raise_exception=_refuse, strftime_now=lambda pattern: datetime.now().strftime(pattern))


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        try:
            self._template = _SANDBOX.from_string(source, globals=dict(special_tokens))
        except TemplateError as error:
            raise TokenizerError(f"the chat template does not compile: {error}") from None

    def render(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**variables, "messages": messages})
        except Exception as error:  # a template is a program, and can fail in any way
            message = f"The model's chat template failed on these messages: {error}"
            raise InvalidRequest(message, code="template_error", param="messages") from None
