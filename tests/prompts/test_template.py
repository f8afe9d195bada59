import io
import json
import zipfile

import pytest

from corral.domain.errors import InvalidRequest
from corral.prompts import bundle
from corral.prompts.conversation import Conversation, render
from corral.prompts.template import ChatTemplate
from corral.prompts.tokenizer import Tokenizer

MESSAGES = [{"role": "user", "content": "<é> {{ 1 + 1 }}"}, {"role": "assistant", "content": "b"}]


def render_chat(files, messages=MESSAGES, tools=()):
    return render(Conversation(messages, tools), Tokenizer(files).template(for_tools=bool(tools)), None)


def test_templates_render_as_transformers_renders_them(tiny_model):
    from transformers import AutoTokenizer

    template = """{{ bos_token }}
    {% for message in messages %}
        {% if tools is not none %}{% break %}{% endif %}
        {% generation %}{{ message | tojson }}{% endgeneration %}
    {% endfor %}
    {% if add_generation_prompt %}{{ strftime_now('%%') }}{{ eos_token }}{% endif %}"""
    expected = AutoTokenizer.from_pretrained(tiny_model).apply_chat_template(
        MESSAGES, chat_template=template, add_generation_prompt=True, tokenize=False
    )
    assert "<é> {{ 1 + 1 }}" in expected
    assert render_chat(bundle.with_template(bundle.from_folder(tiny_model), template)) == expected


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.json }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
    ],
)
def test_a_template_stays_in_its_sandbox_and_its_failure_is_explained(template, cause):
    with pytest.raises(InvalidRequest, match=cause):
        ChatTemplate(template, {}).render(MESSAGES, {})


def test_older_spellings_of_templates_and_special_tokens_are_read(tiny_model):
    named = [
        {"name": "tool_use", "template": "{{ tools | length }}"},
        {"name": "default", "template": "{{ bos_token }}{{ eos_token }}"},
    ]
    files = {
        "tokenizer.json": (tiny_model / "tokenizer.json").read_bytes(),
        "tokenizer_config.json": json.dumps({"chat_template": named, "bos_token": {"content": "<s>"}}).encode(),
        "special_tokens_map.json": b'{"eos_token": "</s>"}',
    }
    assert render_chat(files) == "<s></s>"
    assert render_chat(files, tools=[{}]) == "1"


def test_a_model_with_no_template_says_so(tiny_model):
    tokenizer = Tokenizer({"tokenizer.json": (tiny_model / "tokenizer.json").read_bytes()})
    with pytest.raises(InvalidRequest, match="no chat template"):
        tokenizer.template()


def test_only_known_files_of_bounded_size_are_taken_from_an_archive(monkeypatch):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as zipped:
        for name in ("tokenizer.json", "../tokenizer_config.json", "setup.py"):
            zipped.writestr(name, "{}")
    assert bundle.from_archive(archive.getvalue()) == {"tokenizer.json": b"{}"}
    monkeypatch.setattr(bundle, "_MAX_FILE_BYTES", 1)
    with pytest.raises(bundle.TokenizerError, match="unpacks to more"):
        bundle.from_archive(archive.getvalue())


@pytest.mark.parametrize(
    ("written", "expected"),
    [("call.function.arguments.city", "Oslo"), ("'=' + call.function.arguments", '={"city": "Oslo"}')],
)
def test_a_calls_arguments_reach_the_template_in_the_form_that_it_takes(written, expected):
    call = {"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    template = ChatTemplate(f"{{% for call in messages[0].tool_calls %}}{{{{ {written} }}}}{{% endfor %}}", {})
    assert (
        render(Conversation([{"role": "assistant", "content": "", "tool_calls": [call]}]), template, None) == expected
    )
