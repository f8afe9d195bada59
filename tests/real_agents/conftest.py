import json
from contextlib import closing

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.real_agents.agents import KEY, MODEL, ClaudeCode, Codex
from tests.support.corral import NO_PROBES
from tests.support.grpc_engine import GrpcEngine
from tests.support.tiny_model import TURN_END, TURN_START

#: It keeps earlier thoughts, so a prompt shows whether the agent sent them back.
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory):
    """One token for each byte, as in the tiny model, which takes far longer to make."""
    folder = tmp_path_factory.mktemp("tokenizer")
    vocab = {token: i for i, token in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocab=vocab, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([TURN_START, TURN_END])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": TURN_END, "chat_template": CHAT_TEMPLATE}))
    return folder


@pytest.fixture(params=[ClaudeCode, Codex], ids=lambda kind: kind.program)
def agent(request, tmp_path):
    with closing(request.param(tmp_path / "agent")) as agent:
        yield agent


@pytest.fixture
def engine(tokenizer_folder):
    with closing(GrpcEngine(tokenizer_folder, MODEL, kind="vllm")) as engine:
        engine.context_length = 131_072  # as in the documented settings
        yield engine.start()


@pytest.fixture
def serve(start_corral, engine):
    """Starts a control plane that needs the key, with the engine as its worker."""

    def serve_(*arguments):
        corral = start_corral(*NO_PROBES, *arguments, env={"CORRAL_API_KEY": KEY})
        corral.add(engine.url)
        return corral

    return serve_
