"""Each known difference, under the name of its row in docs/smg.md."""

import re
from typing import NamedTuple

from tests.support.grpc_engine import ANSWER, EOS

from .cases import ARGUMENTS, COMMA

BEFORE_STOP = ANSWER.partition("world")[0]
TEXT = r"(choices.0.(delta.|message.)?|content.\d.)?(content|text)"
COUNTS = r"(usage|meta_info).(completion|output|total)_tokens"
SCORES = [[-0.25, 41, None], [-0.625, 84, None]]


class Difference(NamedTuple):
    #: The case, the model, and "whole" or "streamed".
    request: str
    field: str
    smg: object
    corral: object


class Rule(NamedTuple):
    """Patterns for the start of a request and for a whole field, then each router's value.

    A value is itself, a tuple of alternatives, or `...` for any. None means null or missing.
    """

    request: str
    field: str
    smg: object = ...
    corral: object = ...
    #: What must also hold between the two values.
    relation: object = None

    def covers(self, found):
        return bool(
            re.match(self.request, found.request)
            and re.fullmatch(self.field, found.field)
            and _is(found.smg, self.smg)
            and _is(found.corral, self.corral)
            and (not self.relation or self.relation(found.smg, found.corral))
        )


def _is(value, expected):
    return expected is ... or value in (expected if isinstance(expected, tuple) else [expected])


def _more_by(amount):
    return lambda smg, corral: corral == smg + amount


DECLARED = {
    # Requests
    "Default length": [
        Rule("completion-no-limit", "engine.0.max_tokens", 2044, 16),
        Rule("completion-no-limit", COUNTS, relation=_more_by(-20)),
        Rule("completion-no-limit", TEXT, corral="Grüße aus 東"),
        Rule("completion-no-limit", "choices.0.finish_reason", "stop", "length"),
        Rule("completion-no-limit", "choices.0.matched_stop", EOS, None),
        Rule("generate-no-limit", "engine.0.max_tokens", (2044, 2048), 128),
        Rule("chat-no-limit trtllm", "engine.0.max_tokens", 2048, 2025),
    ],
    "Past the context": [Rule("bad-length", "status", 200, 400)],
    "Fields an engine lacks": [
        Rule("chat-seed sglang", "status", 200, 400),
        Rule("chat-min-tokens mlx", "status", 200, 400),
        Rule("chat-(regex|ebnf) mlx", "status", 200, 400),
    ],
    "Fields SMG drops": [
        Rule("chat-bias", "engine.0.logit_bias.5", None, 2),
        Rule("chat-min-tokens", "engine.0.min_tokens", 0, 3),
        Rule("chat-seed trtllm", "engine.0.seed", None, 7),
        Rule("chat-stop-token trtllm", "engine.0.stop_token_ids", None, [COMMA]),
        Rule("chat-stop-token trtllm", COUNTS, relation=_more_by(-17)),
    ],
    "Requests SMG refuses": [
        Rule("completion-tokens", "status", 400, 200),
        Rule(r"\w+-stop(-kept)? mlx", "status", 400, 200),
        Rule(r"\w+-n mlx", "status", 400, 200),
    ],
    "Tools in the prompt": [
        Rule("tools-plain-template", "engine.0.prompt", relation=lambda smg, ours: ours.endswith(smg)),
        Rule("tools-plain-template", "usage.(prompt|total)_tokens", relation=lambda smg, corral: corral > smg),
    ],
    "Embeddings": [
        Rule("embed-list", "engine.0.prompt", "Once Twice", "Once"),
        Rule("embed-list", "data.0.embedding", corral=[4, 49, 71, 0.5]),
        Rule("embed-list", r"(data|engine).1.\w+", None),
        Rule("embed-list", "usage.(prompt|total)_tokens", 10, 9),
        Rule("embed-base64", "data.0.embedding", [4, 49, 71, 0.5], "AACAQAAAREIAAI5CAAAAPw=="),
    ],
    # Answers
    "Stop strings": [
        Rule(r"\w+-stop(-kept)? ", "engine.0.stop", ["world"], None),
        Rule(r"\w+-stop(-kept)? sglang", COUNTS, relation=_more_by(-11)),
        Rule(r"\w+-stop(-kept)? trtllm", COUNTS, relation=lambda smg, corral: corral - smg in (1, 5)),
        Rule(r"\w+-stop trtllm streamed", TEXT, BEFORE_STOP + "worl", BEFORE_STOP),
        Rule("chat-stop-kept trtllm", TEXT, corral=BEFORE_STOP + "world"),
    ],
    "`matched_stop`": [
        Rule("(?!.*-stop)(.* streamed|.* (vllm|trtllm) whole)", r"choices.\d.matched_stop", None, EOS),
        Rule("chat-stop-token", "choices.0.matched_stop", None, COMMA),
        Rule("completion-stop .* streamed", "choices.0.matched_stop", None, "world"),
    ],
    "Logprobs": [
        Rule("chat-logprobs .* streamed", "choices.0.logprobs.content.2.*", corral=None),
        Rule("completion-logprobs", "choices.0.logprobs.*", None),
        Rule("(chat|completion)-logprobs vllm", "engine.0.logprobs", 2, 3),
        Rule("generate-logprobs (vllm|mlx)", "engine.0.logprobs", None, (0, 1)),
        Rule("generate-logprobs", "meta_info.output_token_logprobs", (None, [row[:2] for row in SCORES]), SCORES),
    ],
    "Space around reasoning": [
        Rule("chat-reasoning |message-thinking", ".*(reasoning_content|thinking)", "\nHm.\n", "Hm."),
        Rule("chat-reasoning |message-thinking", TEXT, "\n\nSure.", "Sure."),
    ],
    "Reasoning tokens": [
        Rule("chat-reasoning", "usage.completion_tokens_details.reasoning_tokens", corral=11),
        Rule("message-thinking", "usage.output_tokens_details.thinking_tokens", corral=None),
        Rule("generate", "meta_info.reasoning_tokens", 0, None),
    ],
    "Streamed tool calls": [
        Rule("tools-json .* streamed", TEXT, "\n]", None),
        Rule("tools-deepseek .* streamed", ".*.function.arguments", corral=(ARGUMENTS, {})),
        Rule("tools-pythonic .* streamed", "choices.0.delta.tool_calls.*", None),
        Rule("tools-pythonic .* streamed", "choices.0.finish_reason", "stop", "tool_calls"),
    ],
    "Tool call ids": [
        Rule("tools-mistral", r".*tool_calls.\d.id", "call_…", "…"),
        Rule("tools-kimik2", r".*tool_calls.\d.id", "call_…", ("functions.weather:0", "functions.clock:1")),
        Rule("message-tools", "content.0.id", "toolu_…", "call_…"),
    ],
    "Cached tokens in messages": [
        Rule("message", "usage.cache_read_input_tokens", 0, 2),
        Rule("message", "usage.input_tokens", relation=_more_by(-2)),
    ],
    "Constant fields": [
        Rule("chat|tools|completion", "system_fingerprint", "default", None),
        Rule("chat|tools", "service_tier", "default", None),
        Rule("chat|tools", r"usage.\w+_details.(audio|\w+_prediction)_tokens", 0, None),
        Rule(
            "message", "usage.(cache_creation[.].*|service_tier|inference_geo)", (0, "standard", "not_available"), None
        ),
        Rule("generate", "meta_info.weight_version", "default", None),
        Rule("embed", "usage.completion_tokens", 0, None),
    ],
    "Errors": [
        Rule("", "error.message"),
        Rule("", "error.param", None, ("model", "response_format", "tool_choice")),
        Rule("bad-value", "error.code", "decimal_below_min_value", "invalid_value"),
        Rule(".* mlx", "error.code", "invalid_request_parameters", "unsupported_parameter"),
    ],
    # /generate
    "One answer": [
        Rule("generate.* whole", "listed", 1, None),
        Rule("generate.* streamed", "index", 0, None),
        Rule("generate", "meta_info.id", "gnt-…", "…"),
    ],
    "`finish_reason`": [
        Rule("generate.* streamed", "meta_info.finish_reason", ("stop", "length"), None),
        Rule("generate.* streamed", "meta_info.finish_reason.(type|length)", None, ("stop", "length", 2)),
        Rule("generate", "meta_info.finish_reason.matched", None, (EOS, "world")),
        Rule("generate", "meta_info.matched_stop", None, (EOS, "world")),
    ],
    "`output_ids`": [
        Rule("generate(-no-limit)? .* whole", "output_ids", relation=lambda smg, corral: smg == [*corral, EOS]),
        Rule("generate-stop (sglang|trtllm) whole", "output_ids", relation=lambda _, corral: len(corral) == 25),
        Rule("generate.* streamed", "output_ids", relation=lambda smg, corral: len(smg or ()) <= 1 < len(corral)),
        Rule("generate(-no-limit)? tokenspeed streamed", COUNTS, 35, 36),
    ],
    "Streamed text": [
        Rule("generate(-no-limit)? .* streamed", "text", ANSWER.replace("ü", "��"), ANSWER),
        Rule("generate-stop .* streamed", "text", corral=BEFORE_STOP),
    ],
    # Seen only by engines
    "Engine requests": [
        Rule(".* whole", r"engine.\d.stream", False, True),
        Rule(r"\w+-n ", r"engine.\d.n", 2, 1),
    ],
    "The schema for `required`": [
        Rule("tools-required", "engine.0.constraint.json_schema.items.anyOf.0.additionalProperties", None, False),
        Rule(
            "tools-required",
            "engine.0.constraint.json_schema.items(.anyOf.0)?.type",
            (None, "object"),
            (None, "object"),
        ),
    ],
}
