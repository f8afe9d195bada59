"""/v1/completions"""

from corral.domain.errors import InvalidRequest
from corral.gateway.generating.fields import OPENAI_REFUSALS, Alternatives, OpenAiFields, TokenId, refuse_fields
from corral.gateway.generating.openai_writers import CompletionWriter
from corral.gateway.generating.prompts import PromptField, PromptReader
from corral.gateway.generating.task import Task
from corral.gateway.request import decode_body

_DEFAULT_MAX_TOKENS = 16
_REFUSALS = {**OPENAI_REFUSALS, "tools": ([],), "top_logprobs": (0,)}


class CompletionRequest(OpenAiFields):
    prompt: PromptField
    max_tokens: TokenId | None = None
    max_completion_tokens: TokenId | None = None
    logprobs: Alternatives | None = None
    echo: bool | None = None
    add_special_tokens: bool = True


def prepare(body: bytes, reader: PromptReader) -> tuple[Task, CompletionWriter]:
    refuse_fields(body, _REFUSALS)
    fields = decode_body(body, CompletionRequest)
    asked = fields.max_tokens if fields.max_completion_tokens is None else fields.max_completion_tokens
    if asked == 0 and not fields.echo:
        raise InvalidRequest("max_tokens must be at least 1, unless echo is set", param="max_tokens")
    prompts = reader.read(fields.prompt, "prompt", asked, _DEFAULT_MAX_TOKENS, special=fields.add_special_tokens)
    sampling = fields.sampling(
        reader.model.sampling_defaults,
        constraint=fields.constraint(),
        logprobs=fields.logprobs,
        prompt_logprobs=bool(fields.echo) and fields.logprobs is not None,
    )
    task = Task(reader, prompts, fields, sampling, bool(fields.stream))
    return task, CompletionWriter(task, fields.stream_options, echo=bool(fields.echo))
