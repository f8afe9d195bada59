"""`bad_words` and `allowed_token_ids`. The gRPC protocols have no mask of tokens, so both become logit biases."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from corral.domain.engine_errors import Unsupported
from corral.domain.errors import InvalidRequest
from corral.engines.inference import Sampling
from corral.gateway.generation.prompts import Preprocessor
from corral.gateway.generation.request import SamplingFields
from corral.prompts.tokenizer import Tokenizer

# Decisive at the highest temperature, and still finite in float16.
_BAN = -10_000.0
# Well over the spread of a model's logits, and small enough for float32 to keep the differences between them.
_BOOST = 256.0


def with_token_masks(sampling: Sampling, fields: SamplingFields, preprocessor: Preprocessor) -> Sampling:
    if not fields.bad_words and fields.allowed_token_ids is None:
        return sampling
    preprocessor.check_tokens(sampling.logit_bias, "logit_bias")
    banned = _banned_tokens(fields.bad_words or (), preprocessor.tokenizer)
    bias = sampling.logit_bias | dict.fromkeys(banned, _BAN)
    if fields.allowed_token_ids is None:
        return replace(sampling, logit_bias=bias)
    preprocessor.check_tokens(fields.allowed_token_ids, "allowed_token_ids")
    allowed = set(fields.allowed_token_ids) - banned
    _check_allowed(allowed, sampling)
    # Banning all the others would take a bias for each token of the vocabulary, which engines cannot take.
    boost = _BOOST * max(sampling.temperature, 1)
    boosted = {token: bias.get(token, 0) + boost for token in allowed}
    return replace(sampling, logit_bias=boosted, has_allowed_tokens=True)


def _banned_tokens(words: Sequence[str], tokenizer: Tokenizer) -> set[int]:
    """As in vLLM: each word, and its form after a space if that is one token too."""
    banned: set[int] = set()
    for word in map(str.lstrip, words):
        bare, spaced = (tokenizer.encode(text, add_special_tokens=False) for text in (word, f" {word}"))
        if not bare:
            raise InvalidRequest("bad_words must not have an empty word", param="bad_words")
        if len(bare) > 1:
            message = f"Over gRPC, each of bad_words must be one token, and {word[:40]!r} has {len(bare)}"
            raise Unsupported(message, param="bad_words")
        banned.update(bare, spaced if len(spaced) == 1 else ())
    return banned


def _check_allowed(allowed: Collection[int], sampling: Sampling) -> None:
    param = "allowed_token_ids"
    if not allowed:
        raise InvalidRequest(f"{param} leaves no token to choose from", param=param)
    if sampling.constraint:  # where it rules out every allowed token, the engine would take another
        raise Unsupported(f"Over gRPC, {param} cannot be combined with {sampling.constraint.param}", param=param)
    if sampling.repetition_penalty != 1:  # it would scale the bias along with the logit
        message = f"Over gRPC, {param} needs a repetition_penalty of 1, and it is {sampling.repetition_penalty:g}"
        raise Unsupported(message, param=param)
