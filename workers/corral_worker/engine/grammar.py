"""Structured output: JSON schemas, regular expressions and EBNF grammars, enforced by llguidance."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from llguidance import LLMatcher, LLTokenizer, grammar_from

from corral_worker.errors import InvalidRequest
from corral_worker.models.config import ModelConfig

MAX_ERROR_CHARS = 500
# llguidance resolves references recursively, and a stack overflow would kill the process.
MAX_CHARACTERS = 500_000
MAX_RULES = 1000
_STACK_BYTES = 512 << 20
_RULE_MARKS = {
    "json_schema": re.compile('ref"'),
    "ebnf_grammar": re.compile(r'^\s*[?!]?[\w.-]+\s*:|ref"', re.MULTILINE),
}


class GrammarCompiler:
    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self._path = folder / "tokenizer.json"
        self._config = config
        self._compiler = ThreadPoolExecutor(1, "grammars")
        usual = threading.stack_size(_STACK_BYTES)
        self._compiler.submit(lambda: None)  # start its thread while the large stack size applies
        threading.stack_size(usual)
        self._tokenizer: LLTokenizer | None = None

    def compile(self, field: str, text: str) -> "GrammarMatcher":
        """Blocks. The first call also loads the tokenizer."""
        if len(text) > MAX_CHARACTERS or (field in _RULE_MARKS and len(_RULE_MARKS[field].findall(text)) > MAX_RULES):
            raise InvalidRequest(
                f"{field} may have at most {MAX_CHARACTERS} characters, and {MAX_RULES} rules or references"
            )
        return self._compiler.submit(self._compile, field, text).result()

    def _compile(self, field: str, text: str) -> "GrammarMatcher":
        tokenizer = self._load_tokenizer(field)
        try:
            if field == "json_schema":
                # Given flexible whitespace, a small model may emit whitespace without end.
                grammar = LLMatcher.grammar_from_json_schema(
                    text, defaults={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
                )
            else:
                grammar = grammar_from("regex" if field == "regex" else "ebnf", text)
        except ValueError as error:
            raise InvalidRequest(f"{field} is invalid: {str(error)[:MAX_ERROR_CHARS]}") from None
        matcher = GrammarMatcher(LLMatcher(tokenizer, grammar, log_level=0))
        matcher.token_bitmask()  # some errors appear only with the first mask
        if matcher.error:
            raise InvalidRequest(f"{field} is invalid: {matcher.error}")
        return matcher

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


class GrammarMatcher:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    @property
    def is_terminated(self) -> bool:
        return self._matcher.is_stopped()

    @property
    def error(self) -> str:
        return " ".join(self._matcher.get_error().partition("<state>")[0].split())[:MAX_ERROR_CHARS]

    def token_bitmask(self) -> bytes:
        return self._matcher.compute_bitmask()

    def accept_token(self, token: int) -> None:
        self._matcher.consume_token(token)

    def copy(self) -> "GrammarMatcher":
        return GrammarMatcher(self._matcher.deep_copy())
