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


CALL = "{% for c in m.tool_calls or () %}[call {{ c.function.arguments | tojson }}]{% endfor %}"
WITH_CALLS = {
    "skips calls when it counts turns": "{% set n = namespace(i=0) %}{% for m in messages if m.role != 'system' %}"
    "{% if m.role != 'tool' and not m.tool_calls %}"
    "{{ raise_exception('order') if (m.role == 'user') != (n.i % 2 == 0) }}{% set n.i = n.i + 1 %}{% endif %}"
    "{{ raise_exception('empty') if m.role == 'assistant' and not (m.content or m.tool_calls) }}"
    "{{ messages[0].content if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
    "{{ m.content if not m.tool_calls }}" + CALL + "{% endfor %}{{ tools | tojson }}",
    "alternates, and drops text beside calls": "{{ tools | tojson }}{% for m in messages %}"
    "{{ raise_exception('order') if m.role != 'tool' and m.role == (loop.previtem or {}).role }}"
    "{{ m.content if not m.tool_calls }}" + CALL + "{% endfor %}",
    "takes the first turn for the user's": "{% if tools %}{{ tools | tojson }}{{ messages[0].content }}{% endif %}"
    "{% for m in messages[1 if tools else 0:] %}" + TURN + CALL + "{% endfor %}",
    "fails without a list of tools": "{% for t in tools %}{{ t | tojson }}{% endfor %}"
    "{% for m in messages %}{{ m.content if not m.tool_calls }}" + CALL + "{% endfor %}",
    "drops text beside calls that were answered": "{{ tools | tojson }}{% for m in messages %}"
    "{% set later = messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') | list %}"
    "{{ m.content if not (m.tool_calls and later) }}" + CALL + "{% endfor %}",
}


def turn(role, number):
    if role != "call":
        return {"role": role, "content": f"text{number}", **({"tool_call_id": "c"} if role == "tool" else {})}
    call = {"id": "c", "type": "function", "function": {"name": "book", "arguments": f'{{"k": "value{number}"}}'}}
    return {"role": "assistant", "content": f"text{number}", "tool_calls": [call]}


@pytest.mark.parametrize("name", WITH_CALLS)
@pytest.mark.parametrize("tools", [TOOLS, []])
def test_every_order_with_calls_is_rendered_whole(name, tools):
    compiled = ChatTemplate(WITH_CALLS[name], {})
    for roles in product(("system", "user", "assistant", "call", "tool"), repeat=4):
        text = render(Conversation([turn(role, at) for at, role in enumerate(roles)], tools), compiled, None)
        expected = [f"text{at}" for at in range(4)] + [f"value{at}" for at in range(4) if roles[at] == "call"]
        assert all(word in text for word in expected), roles


def test_results_are_put_in_the_order_of_their_calls():
    user, asking, _ = called()
    asking["tool_calls"] += [asking["tool_calls"][0] | {"id": "c2"}]
    results = [{"role": "tool", "tool_call_id": one, "content": f"for {one}"} for one in ("c2", "c1")]
    text = prompt(template(KINDS[1]), [user, asking, *results], TOOLS)
    assert text.index("for c1") < text.index("for c2")


def test_reasoning_becomes_a_part_for_a_template_that_reads_only_parts():
    parts = "{% for p in m.content %}{{ '<t>' ~ p.thinking ~ '</t>' if p.thinking else p.text }}{% endfor %}"
    source = "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    text = prompt(source + CALL + "{% endfor %}", called(reasoning_content="Hm.", content="Sure."))
    assert "<t>Hm.</t>Sure.[call" in text


def test_a_schema_that_a_template_fails_on_is_written_more_plainly():
    listing = "{% for k, v in t.function.parameters.properties | items %}{{ k + ': ' + v.type + v.description }}"
    source = "{% for t in tools %}{{ t.function.name }}" + listing + "{{ '=' + v.default if v.default }}{% endfor %}"
    properties = {"a": {"type": ["null", "string"]}, "b": {"type": "integer", "default": 1, "description": "Days"}}
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": properties}}}
    text = prompt(source + "{% endfor %}" + TEMPLATES["takes anything"], called()[:1], [tool])
    assert 'a: string{"type": ["null", "string"]}b: integerDays {"default": 1}' in text


def test_a_system_turn_with_an_image_that_is_refused_becomes_the_users():
    source = "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' and m.content is not string }}"
    source += "{{ m.role }}:{{ m.content if m.content is string else '<img>' }} {% endfor %}"
    messages = [{"role": "system", "content": [{"type": "image"}]}, {"role": "user", "content": "Hi"}]
    assert render(Conversation(messages, image_text="<img>"), ChatTemplate(source, {}), None) == "user:<img> user:Hi "
