"""The same two calls, as each family of models writes them."""

CALLS = [("weather", {"city": '東京 </tool_call> "}]', "days": [1, 2]}), ("clock", {})]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
        },
    },
    {"type": "function", "function": {"name": "clock"}},
]

ARGUMENTS = r'{"city": "東京 </tool_call> \"}]", "days": [1, 2]}'
_WEATHER, _CLOCK = f'{{"name": "weather", "arguments": {ARGUMENTS}}}', '{"name": "clock", "arguments": {}}'
_BEGIN, _SEP, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_PYTHON = """[weather(city='東京 </tool_call> "}]', days=[1, 2]), clock()]"""

SAMPLES = [
    ("qwen", f"<tool_call>\n{_WEATHER}\n</tool_call>\n<tool_call>\n{_CLOCK}\n</tool_call>"),
    ("qwen", f"<tool_call>{_WEATHER}</tool_call><tool_call>{_CLOCK}"),
    (
        "llama",
        f'<|python_tag|>{{"name": "weather", "parameters": {ARGUMENTS}}}; {{"name": "clock", "parameters": {{}}}}',
    ),
    ("llama", f'{{"type": "function", "name": "weather", "parameters": {ARGUMENTS}}}\n{_CLOCK}'),
    ("mistral", f"[TOOL_CALLS] [{_WEATHER}, {_CLOCK}]"),
    ("mistral", f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]clock[CALL_ID]a1b2c3d4e[ARGS]{{}}"),
    (
        "deepseek",
        f"<｜tool▁calls▁begin｜>{_BEGIN}function{_SEP}weather\n```json\n{ARGUMENTS}\n```{_END}\n"
        f"{_BEGIN}function{_SEP}clock\n```json\n{{}}\n```{_END}<｜tool▁calls▁end｜>",
    ),
    (
        "deepseek",
        f"<｜tool▁calls▁begin｜>{_BEGIN}weather{_SEP}{ARGUMENTS}{_END}{_BEGIN}clock{_SEP}{{}}{_END}<｜tool▁calls▁end｜>",
    ),
    (
        "kimik2",
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{ARGUMENTS}"
        "<|tool_call_end|><|tool_call_begin|>functions.clock:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
        "<|tool_calls_section_end|>",
    ),
    ("pythonic", _PYTHON),
    ("pythonic", f"<|python_start|>{_PYTHON}<|python_end|>"),
    ("json", f"[\n  {_WEATHER},\n  {_CLOCK}\n]"),
    ("json", f"```json\n[{_WEATHER}, {_CLOCK}]\n```"),
]
HARMONY = (
    "<|channel|>analysis<|message|>Let me see.<|end|><|start|>assistant<|channel|>commentary<|message|>One moment."
    "<|end|><|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json"
    f"<|message|>{ARGUMENTS}<|call|>"
)
