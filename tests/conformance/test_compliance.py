"""llm-comply checks responses against the schemas that each API's makers publish."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = Path(sys.executable).with_name("llm-comply")
CALL = '[{"name": "get_weather", "parameters": {"location": "Oban"}}]'
#: By format, its check of a forced call, and how many checks it has that need no model of a given name.
FORMATS = {
    "openai-chat": ("chat-tool-calling", 8),
    "anthropic": ("anth-tool-calling", 8),
    "open-responses": ("tool-calling", 12),
}


def check(served, api, *options):
    command = [PROGRAM, "--format", api, "-u", f"{served.corral.url}/v1", "-k", "unused", "-m", served.model, "--json"]
    printed = subprocess.run([*command, *options], capture_output=True, check=False).stdout
    return {one["id"]: one.get("errors") for one in json.loads(printed)["results"] if one["status"] != "skipped"}


@pytest.mark.parametrize("api", FORMATS)
def test_every_check_passes_on_a_grpc_worker(serve, tiny_vision_model, api):
    served = serve("vllm", folder=tiny_vision_model, settings={"supports_vision": True, "context_length": 16384})
    forced_call, count = FORMATS[api]
    served.engine.answer = "Hello, Alice."
    errors = check(served, api)
    served.engine.answer = CALL
    errors |= check(served, api, "--filter", forced_call)
    assert len(errors) == count and not any(errors.values()), errors
