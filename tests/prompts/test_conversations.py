"""Whatever order of roles a client sends, all of it reaches the model."""

from itertools import product

import pytest

from corral.prompts import bundle
from corral.prompts.conversation import Conversation, render
from corral.prompts.template import ChatTemplate
from tests.support.call_templates import KINDS, template

TURN = "[{{ m.role }}: {{ m.content }}]"
TEMPLATES = {
    "takes anything": "{% for m in messages %}" + TURN + "{% endfor %}",
    "drops later system turns": "{% for m in messages %}"
    "{% if m.role != 'system' or loop.first %}" + TURN + "{% endif %}{% endfor %}",
    "refuses later system turns": "{% for m in messages %}"
    "{{ raise_exception('late') if m.role == 'system' and not loop.first }}" + TURN + "{% endfor %}",
    "alternates": "{% for m in messages %}"
    "{{ raise_exception('order') if m.role != loop.cycle('user', 'assistant') }}" + TURN + "{% endfor %}",
    "needs a user": "{{ raise_exception('no user') if 'user' not in messages | map(attribute='role') }}"
    "{% for m in messages %}" + TURN + "{% endfor %}",
}
TOOLS = [{"type": "function", "function": {"name": "book", "parameters": {"type": "object", "properties": {}}}}]


def prompt(source, messages, tools=()):
    return render(Conversation(messages, tools), ChatTemplate(source, {}), None)


def called(arguments="{}", **fields):
    call = {"id": "c1", "type": "function", "function": {"name": "book", "arguments": arguments}}
    return [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": "", "tool_calls": [call], **fields},
        {"role": "tool", "tool_call_id": "c1", "content": "booked"},
    ]


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_order_of_roles_is_rendered_whole_and_in_order(name):
    compiled = ChatTemplate(TEMPLATES[name], {})
    for length in (1, 2, 3, 4):
        for roles in product(("system", "user", "assistant", "tool"), repeat=length):
            messages = [{"role": role, "content": f"text{number}"} for number, role in enumerate(roles)]
            text = render(Conversation(messages, []), compiled, None)
            places = [text.find(message["content"]) for message in messages]
            assert -1 not in places and places == sorted(places), roles


def test_a_template_that_takes_the_roles_gets_them_unchanged():
    messages = [{"role": role, "content": "x"} for role in ("system", "system", "user", "system")]
    assert prompt(TEMPLATES["takes anything"], messages) == "[system: x][system: x][user: x][system: x]"


@pytest.mark.parametrize("arguments", ['{"port": "Ob', "[1]", "7"])
def test_an_earlier_call_with_broken_arguments_is_shown_as_it_was(arguments):
    assert f"<k>invalid_arguments</k><v>{arguments}</v>" in prompt(template(KINDS[1]), called(arguments), TOOLS)


def test_reasoning_goes_where_the_template_looks_for_it():
    source = template(KINDS[1]).replace("reasoning_content", "thinking")
    assert "<muse>Hm.</muse>" in prompt(source, called(reasoning_content="Hm."), TOOLS)


def test_text_beside_calls_is_kept_by_a_template_that_would_drop_it():
    source = template(KINDS[1]).replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}")
    text = prompt(source, called(content="Sure."), TOOLS)
    assert text.index("Sure.") < text.index("<use>book") < text.index("booked")


def test_the_template_for_tools_is_read_from_its_own_file(tmp_path):
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("for tools")
    (tmp_path / "chat_template.jinja").write_text("plain")
    files = bundle.from_folder(tmp_path)
    assert bundle.template_sources(files) == {"default": "plain", "tool_use": "for tools"}
    assert bundle.template_sources(bundle.with_template(files, "{{ own }}")) == {"default": "{{ own }}"}
