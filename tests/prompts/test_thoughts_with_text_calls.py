from corral.prompts.conversation import Conversation, render
from corral.prompts.template import ChatTemplate

THOUGHTS_BUT_NO_CALLS = (
    "{% for message in messages %}<{{ message.role }}>"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content }}{% endfor %}"
)


def test_thoughts_are_kept_where_calls_are_written_as_text():
    call = {"id": "1", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "Hi.", "reasoning_content": "A greeting."},
        {"role": "user", "content": "Read it"},
        {"role": "assistant", "content": "Sure.", "reasoning_content": "A task.", "tool_calls": [call]},
        {"role": "tool", "content": "text", "tool_call_id": "1"},
    ]
    prompt = render(Conversation(messages), ChatTemplate(THOUGHTS_BUT_NO_CALLS, {}), None)
    assert "<think>A greeting.</think>Hi." in prompt
    assert "<think>A task.</think>Sure.\n<tool_call>" in prompt
