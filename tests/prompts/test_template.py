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
    assert render_chat(files, tools=[{"function": {}}]) == "1"


def test_a_model_with_no_template_says_so(tiny_model):
    tokenizer = Tokenizer({"tokenizer.json": (tiny_model / "tokenizer.json").read_bytes()})
    with pytest.raises(InvalidRequest) as raised:
        tokenizer.template()
    assert raised.value.code == "no_chat_template"


def test_only_known_files_of_bounded_size_are_taken_from_an_archive(monkeypatch):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as zipped:
        for name in ("tokenizer.json", "../tokenizer_config.json", "setup.py"):
            zipped.writestr(name, "{}")
    assert bundle.from_archive(archive.getvalue()) == {"tokenizer.json": b"{}"}
    monkeypatch.setattr(bundle, "_MAX_FILE_BYTES", 1)
    with pytest.raises(bundle.TokenizerError, match="unpacks to more"):
        bundle.from_archive(archive.getvalue())


CALLS = [
    {"id": f"call_to_{city}", "function": {"name": "weather", "arguments": f'{{"city": "{city}"}}'}}
    for city in ("Oslo", "Rome")
]
HISTORY = [
    {"role": "user", "content": "Q"},
    {"role": "assistant", "content": "", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "call_to_Rome", "content": "hot"},
    {"role": "tool", "tool_call_id": "call_to_Oslo", "content": "cold"},
]


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ("{% for c in m.tool_calls %}{{ c.function.arguments.values() | first }} {% endfor %}", "Oslo Rome cold hot"),
        (
            "{% for c in m.tool_calls %}{{ '=' + c.function.arguments }} {% endfor %}",
            '={"city": "Oslo"} ={"city": "Rome"} cold hot',
        ),
        (
            "{% for c in m.tool_calls if m.content is none %}{{ c.function.arguments.values() | first }} {% endfor %}",
            "Oslo Rome cold hot",
        ),
        ("{{ m.tool_calls[0].function.arguments.values() | first }} ", "Oslo cold Rome hot"),
        (
            "{% for c in m.tool_calls if c.id | length == 9 %}{{ c.function.arguments.values() | first }} {% endfor %}",
            "Oslo Rome cold hot",
        ),
    ],
)
def test_earlier_calls_reach_the_template_in_the_form_that_it_takes(calls, expected):
    source = (
        "{% for m in messages[1:] %}{% if m.tool_calls %}" + calls + "{% else %}{{ m.content }} {% endif %}{% endfor %}"
    )
    assert render(Conversation(HISTORY), ChatTemplate(source, {}), None).strip() == expected


def test_a_template_of_alternating_turns_alone_still_shows_tools_and_their_results():
    source = """{% for m in messages %}{{ m.tools }}
    {{ m.content if m.role == loop.cycle('user', 'assistant') else raise_exception('out of turn') }}{% endfor %}"""
    text = render(Conversation(HISTORY, [{"function": {"name": "forecast"}}]), ChatTemplate(source, {}), None)
    assert all(word in text for word in ("forecast", "Oslo", "Rome", "hot", "cold"))


@pytest.mark.parametrize(
    ("shown", "expected"),
    [("tools[0].function | list", "['name']"), ("tools[0].function.name + tools[0].function.description", "f")],
)
def test_a_tool_gets_an_empty_description_only_if_the_template_needs_one(shown, expected):
    template = ChatTemplate(f"{{{{ {shown} }}}}{{{{ tools[0].function.name if tools[0].function.parameters }}}}", {})
    assert render(Conversation(MESSAGES, [{"function": {"name": "f"}}]), template, None) == expected
