"""Chat templates. They come with models from anywhere, so they run in a sandbox."""

import json
import sys
import time
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from corral.domain.errors import ClientLeft, InvalidRequest
from corral.prompts.bundle import TokenizerError
from corral.prompts.cancelling import stop_if_cancelled

Message = dict[str, Any]

# Many templates take quadratic time in the number of messages.
_MAX_CPU_SECS = 5
_STEPS_PER_CHECK = 1024


class TooLong(Exception):
    """The rendered text exceeds its character limit."""


class _Budget:
    """The character and CPU time limits of one rendering."""

    def __init__(self, characters: int) -> None:
        self._characters = characters
        self._steps = 0
        self._deadline: float | None = None

    def step(self) -> None:
        self._steps += 1
        if self._steps % _STEPS_PER_CHECK:
            return
        stop_if_cancelled()
        self._deadline = self._deadline or time.thread_time() + _MAX_CPU_SECS
        if time.thread_time() > self._deadline:
            raise TemplateError(f"it took more than {_MAX_CPU_SECS} s")

    def join(self, pieces: Iterable[str]) -> str:
        kept, size = [], 0
        for piece in pieces:
            if (size := size + len(piece)) > self._characters:
                raise TooLong
            self.step()
            kept.append(piece)
        return "".join(kept)


_BUDGET: ContextVar[_Budget] = ContextVar("budget")


class _GenerationTag(Extension):
    """Some templates mark the assistant's turns for training. Here the tag just renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on.
    if options.get("indent") is None:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)
    # Indenting makes deep values thousands of times as long.
    return _BUDGET.get().join(json.JSONEncoder(ensure_ascii=ensure_ascii, **options).iterencode(value))


@pass_context  # or Jinja would call it once, while compiling
def _step(context: object, value: None) -> None:
    _BUDGET.get().step()


def _with_steps(tree: nodes.Template) -> nodes.Template:
    """Charge each loop iteration to the budget, even if it produces no output."""
    for loop in list(tree.find_all(nodes.For)):
        step = nodes.ExprStmt(nodes.Filter(nodes.Const(None), "_step", [], [], None, None))
        loop.body.insert(0, step.set_lineno(loop.lineno))
    tree.set_environment(_SANDBOX)
    return tree


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


_SANDBOX = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
)
_SANDBOX.filters.update(tojson=_to_json, _step=_step)
_SANDBOX.globals.update(raise_exception=_raise_exception, strftime_now=lambda pattern: datetime.now().strftime(pattern))


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        try:
            self._template = _SANDBOX.from_string(_with_steps(_SANDBOX.parse(source)), globals=dict(special_tokens))
        except TemplateError as error:
            raise TokenizerError(f"the chat template does not compile: {error}") from None

    def render(self, messages: list[Message], variables: Mapping[str, Any], max_chars: int = sys.maxsize) -> str:
        _BUDGET.set(budget := _Budget(max_chars))
        try:
            return budget.join(self._template.generate({**variables, "messages": messages}))
        except (TooLong, ClientLeft):
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            message = f"The model's chat template failed on these messages: {str(error)[:2000]}"
            raise InvalidRequest(message, code="template_error", param="messages") from None
