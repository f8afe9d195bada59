"""Chat templates whose ways of writing a call no named parser knows. Each was made up to stand for a kind."""

_TEXT = "(v if v is string else v | tojson)"
#: The Jinja for a turn's calls, in which `calls` is the list and `c` is one call's function.
_CALLS = {
    "tags for keys": (
        "{% for c in calls %}<use>\n<tool={{ c.name }}>\n{% for k, v in c.arguments | items %}"
        "<arg={{ k }}>\n{{ " + _TEXT + " }}\n</arg>\n{% endfor %}</tool>\n</use>\n{% endfor %}"
    ),
    "tags around keys": (
        "{% for c in calls %}<use>{{ c.name }}{% for k, v in c.arguments | items %}"
        "<k>{{ k }}</k><v>{{ " + _TEXT + " }}</v>{% endfor %}</use>{% endfor %}"
    ),
    "typed attributes": (
        '<|uses|>{% for c in calls %}<|use name="{{ c.name }}">{% for k, v in c.arguments | items %}'
        '<|arg name="{{ k }}" text="{{ "yes" if v is string else "no" }}">{{ ' + _TEXT + " }}</|arg>{% endfor %}"
        "</|use>{% endfor %}<|/uses|>"
    ),
    "name as key": (
        '<|uses|>[{% for c in calls %}{"{{ c.name }}": {{ c.arguments | tojson }}}{{ ", " if not loop.last }}'
        "{% endfor %}]<|/uses|>"
    ),
    "numbered json": (
        '<|uses|>[{% for c in calls %}{"n": "{{ loop.index0 }}", "tool": "{{ c.name }}", '
        '"with": {{ c.arguments | tojson }}}{{ ",\n" if not loop.last }}{% endfor %}]<|/uses|>'
    ),
    "json after a name": "{% for c in calls %}<use={{ c.name }}>{{ c.arguments | tojson }}</use>{% endfor %}",
    "keywords": (
        "{% for c in calls %}<|use|>{{ c.name }}({% for k, v in c.arguments | items %}{{ k }}={{ v | tojson }}"
        '{{ ", " if not loop.last }}{% endfor %})<|/use|>{% endfor %}'
    ),
    "a header for each": (
        "{% for c in calls %}{{ '<|next|>assistant' if not loop.first }} for={{ c.name }}<|body|>"
        '<run name="{{ c.name }}">{{ c.arguments | tojson }}</run>{% endfor %}'
    ),
}
KINDS = list(_CALLS)


def template(kind, *, thought=("<muse>", "</muse>"), text=("", "")):
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning_content %}" + thought[0] + "{{ m.reasoning_content }}" + thought[1] + "{% endif %}"
        "{% if m.role == 'assistant' and m.content %}" + text[0] + "{{ m.content }}" + text[1]
        + "{% else %}{{ m.content }}{% endif %}"
        "{% if m.tool_calls %}{% set calls = m.tool_calls | map(attribute='function') | list %}" + _CALLS[kind]
        + "{% endif %}<|im_end|>{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    )  # fmt: skip
