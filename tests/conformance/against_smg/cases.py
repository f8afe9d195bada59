"""The requests that go through both routers."""

import json
import re
from dataclasses import dataclass

from tests.support import tool_samples
from tests.support.corral import HELLO
from tests.support.grpc_engine import ANSWER, KINDS

#: ChatML, with a place for tools and for earlier calls.
TOOL_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }} {{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}"
    "{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant {{ mood }}{% endif %}"
)
#: The one model whose template has neither.
PLAIN = "plain"
WEATHER, BARE_CLOCK = tool_samples.TOOLS
TOOLS = [WEATHER, {"type": "function", "function": {"name": "clock", "parameters": {"type": "object"}}}]
ARGUMENTS = {"city": "東京", "days": [1, 2]}
CALL = f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': ARGUMENTS}, ensure_ascii=False)}\n</tool_call>"
FORCED_CALL = json.dumps([{"name": "weather", "parameters": ARGUMENTS}])
THOUGHT = "<think>\nHm.\n</think>\n\nSure."
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
#: The tiny model's token for ",".
COMMA = 14
SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "min_p": 0.1, "repetition_penalty": 1.1}
PENALTIES = {"frequency_penalty": 0.2, "presence_penalty": 0.3}
#: Each family's first sample, less the part of its argument that is there to mislead a parser.
PARSED = {parser: re.sub(r' </tool_call> \\?"}]', "", text) for parser, text in reversed(tool_samples.SAMPLES)}
#: Numbered, since either router may choose a parser by the model's name.
PARSER_MODELS = {f"parser-{number}": parser for number, parser in enumerate(PARSED)}
EMBEDDERS = {"sglang-embedder": "sglang", "vllm-embedder": "vllm"}
#: Enough for what the router does by itself, whatever the engine.
ONE = ("tokenspeed",)
TOOL_TURNS = [
    {
        "role": "assistant",
        "tool_calls": [
            {"id": "a", "type": "function", "function": {"name": "weather", "arguments": json.dumps(ARGUMENTS)}}
        ],
    },
    {"role": "tool", "tool_call_id": "a", "content": "Sunny"},
]
MESSAGE_TOOLS = [{"name": "weather", "input_schema": WEATHER["function"]["parameters"]}]


@dataclass
class Case:
    path: str
    body: dict
    answer: str = ANSWER
    models: tuple = KINDS
    streams: bool = True

    def bodies(self, model):
        body = {name: value for name, value in ({"model": model} | self.body).items() if value is not None}
        usage = {"stream_options": {"include_usage": True}} if self.path.endswith("completions") else {}
        return {"whole": body} | ({"streamed": body | {"stream": True} | usage} if self.streams else {})


def chat(answer=ANSWER, models=KINDS, **fields):
    return Case("/v1/chat/completions", {"messages": HELLO, "max_tokens": 400} | fields, answer, models)


def completion(answer=ANSWER, **fields):
    return Case("/v1/completions", {"prompt": "Once", "max_tokens": 400} | fields, answer)


def message(answer=ANSWER, **fields):
    return Case("/v1/messages", {"messages": HELLO, "max_tokens": 400} | fields, answer)


def generate(params=None, **fields):
    return Case("/generate", {"sampling_params": {"max_new_tokens": 400} | (params or {})} | fields)


def unstreamed(path, models=ONE, **fields):
    return Case(path, fields, models=tuple(models), streams=False)


CASES = {
    "chat": chat(),
    "chat-no-limit": chat(max_tokens=None),
    "chat-length": chat(max_tokens=None, max_completion_tokens=2),
    "chat-history": chat(
        models=ONE,
        messages=[{"role": "system", "content": "Be brief."}, *HELLO, {"role": "assistant", "content": "Hi"}, *HELLO],
    ),
    "chat-parts": chat(
        models=ONE, messages=[{"role": "user", "content": [{"type": "text", "text": text} for text in "ab"]}]
    ),
    "chat-template-kwargs": chat(models=ONE, chat_template_kwargs={"mood": "glad"}),
    "chat-sampling": chat(**SAMPLING, **PENALTIES),
    "chat-greedy": chat(temperature=0),
    "chat-seed": chat(seed=7),
    "chat-bias": chat(logit_bias={"5": 2}),
    "chat-min-tokens": chat(min_tokens=3),
    "chat-ignore-eos": chat("Hi", ignore_eos=True, max_tokens=5),
    "chat-stop": chat(stop=["world"]),
    "chat-stop-token": chat(stop_token_ids=[COMMA]),
    "chat-stop-kept": chat(stop=["world"], no_stop_trim=True),
    "chat-n": chat(n=2),
    "chat-logprobs": chat("Hi", logprobs=True, top_logprobs=2),
    "chat-json-object": chat("{}", response_format={"type": "json_object"}),
    "chat-json-schema": chat(
        "{}", response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    ),
    "chat-regex": chat("aa", regex="a+"),
    "chat-ebnf": chat("a", ebnf='root ::= "a"'),
    "chat-reasoning": chat(THOUGHT),
    "chat-reasoning-kept": chat(THOUGHT, ONE, separate_reasoning=False),
    "tools-auto": chat(CALL, tools=TOOLS),
    "tools-unused": chat(models=ONE, tools=TOOLS),
    "tools-plain-template": chat(CALL, (PLAIN,), tools=TOOLS),
    "tools-history": chat(models=ONE, tools=TOOLS, messages=[*HELLO, *TOOL_TURNS]),
    "tools-malformed": chat("<tool_call>\n{oops}\n</tool_call>", ONE, tools=TOOLS),
    "tools-bare": chat(models=ONE, tools=[BARE_CLOCK]),
    "tools-none": chat(models=ONE, tools=TOOLS, tool_choice="none"),
    "tools-required": chat(FORCED_CALL, tools=[WEATHER], tool_choice="required"),
    "tools-named": chat(
        json.dumps(ARGUMENTS), tools=TOOLS, tool_choice={"type": "function", "function": {"name": "weather"}}
    ),
    **{f"tools-{parser}": chat(PARSED[parser], (model,), tools=TOOLS) for model, parser in PARSER_MODELS.items()},
    "completion": completion(),
    "completion-no-limit": completion(max_tokens=None),
    "completion-sampling": completion(**SAMPLING, **PENALTIES),
    "completion-stop": completion(stop="world"),
    "completion-n": completion(n=2),
    "completion-list": completion(prompt=["Once", "Twice"]),
    "completion-tokens": completion(prompt=[40, 41]),
    "completion-echo": completion(echo=True),
    "completion-logprobs": completion("Hi", logprobs=2),
    "message": message(system="Be brief.", temperature=0.5, top_p=0.9, top_k=7),
    "message-length": message(max_tokens=2),
    "message-stop": message(stop_sequences=["world"]),
    "message-thinking": message(THOUGHT, thinking={"type": "enabled", "budget_tokens": 1024}, max_tokens=1500),
    "message-tools": message(CALL, tools=MESSAGE_TOOLS),
    "generate": generate(SAMPLING | PENALTIES, text="Once"),
    "generate-tokens": generate({"max_new_tokens": 2}, input_ids=[40, 41]),
    "generate-no-limit": Case("/generate", {"text": "Once"}),
    "generate-stop": generate({"stop": ["world"]}, text="Once"),
    "generate-logprobs": generate({"max_new_tokens": 2}, text="Once", return_logprob=True),
    "bad-model": unstreamed("/v1/chat/completions", messages=HELLO, model="nobody"),
    "bad-value": unstreamed("/v1/chat/completions", messages=HELLO, temperature=-1),
    "bad-length": unstreamed("/v1/chat/completions", messages=HELLO, max_tokens=5000),
    "embed": unstreamed("/v1/embeddings", EMBEDDERS, input="Once"),
    "embed-list": unstreamed("/v1/embeddings", EMBEDDERS, input=["Once", "Twice"]),
    "embed-base64": unstreamed("/v1/embeddings", EMBEDDERS, input="Once", encoding_format="base64"),
    "tokenize": unstreamed("/v1/tokenize", KINDS, prompt="Hi 東京<|im_end|>"),
    "tokenize-list": unstreamed("/v1/tokenize", prompt=["Hi", "東京"]),
    "detokenize": unstreamed("/v1/detokenize", KINDS, tokens=[40, 41, 2]),
    "detokenize-list": unstreamed("/v1/detokenize", tokens=[[40], [41, 2]], skip_special_tokens=False),
}
