"""JSON schemas, regular expressions and grammars, enforced by llguidance."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from llguidance import LLMatcher, LLTokenizer, grammar_from

from corral_worker.errors import InvalidRequest
from corral_worker.models.config import ModelConfig

_LONGEST_ERROR = 500
# llguidance follows references by recursion, and a stack that overflows takes the process with it.
_MOST_CHARACTERS = 500_000
_MOST_RULES = 1000
_STACK_BYTES = 512 << 20
_RULE_MARKS = {
    "json_schema": re.compile('ref"'),
    "ebnf_grammar": re.compile(r'^\s*[?!]?[\w.-]+\s*:|ref"', re.MULTILINE),
}


class Grammars:
    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self._path = folder / "tokenizer.json"
        self._config = config
        self._compiler = ThreadPoolExecutor(1, "grammars")
        usual = threading.stack_size(_STACK_BYTES)
        self._compiler.submit(lambda: None)  # starts its thread
        threading.stack_size(usual)
        self._tokenizer: LLTokenizer | None = None

    def compile(self, field: str, text: str) -> "GrammarGuide":
        """Slow for a large grammar, and the first time."""
        if len(text) > _MOST_CHARACTERS or (
            field in _RULE_MARKS and len(_RULE_MARKS[field].findall(text)) > _MOST_RULES
        ):
            raise InvalidRequest(
                f"{field} may have {_MOST_CHARACTERS} characters, and {_MOST_RULES} rules or references"
            )
        return self._compiler.submit(self._compile, field, text).result()

    def _compile(self, field: str, text: str) -> "GrammarGuide":
        tokenizer = self._load_tokenizer(field)
        try:
            if field == "json_schema":
                # With free white space, a small model can go on writing it for ever.
                grammar = LLMatcher.grammar_from_json_schema(
                    text, defaults={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
                )
            else:
                grammar = grammar_from("regex" if field == "regex" else "ebnf", text)
        except ValueError as error:
            raise InvalidRequest(f"{field} is invalid: {str(error)[:_LONGEST_ERROR]}") from None
        guide = GrammarGuide(LLMatcher(tokenizer, grammar, log_level=0))
        guide.allowed()  # some faults show only now
        if guide.error:
            raise InvalidRequest(f"{field} is invalid: {guide.error}")
        return guide

    def _load_tokenizer(self, field: str) -> LLTokenizer:
        if self._tokenizer is None:
            if not self._config.eos_tokens:
                raise InvalidRequest(f"{field} needs a model that has an end-of-sequence token")
            try:
                text = self._path.read_text(encoding="utf-8")
                self._tokenizer = LLTokenizer(text, self._config.vocab_size, sorted(self._config.eos_tokens))
            except (OSError, ValueError) as error:
                raise InvalidRequest(
                    f"{field} needs the model's tokenizer.json, which cannot be used: {error}"
                ) from None
        return self._tokenizer


class GrammarGuide:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    @property
    def is_done(self) -> bool:
        return self._matcher.is_stopped()

    @property
    def error(self) -> str:
        return " ".join(self._matcher.get_error().partition("<state>")[0].split())[:_LONGEST_ERROR]

    def allowed(self) -> bytes:
        return self._matcher.compute_bitmask()

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)

    def copy(self) -> "GrammarGuide":
        return GrammarGuide(self._matcher.deep_copy())
