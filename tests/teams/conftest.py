import pytest

from tests.support.corral import MODEL, bearer


class Team:
    """One key's holder."""

    def __init__(self, corral, name, **fields):
        self.corral, self.name = corral, name
        made = corral.make_key(name, "inference", **fields)
        self.id, self.headers = made["id"], bearer(made["key"])

    def chat(self, text="Hello", model=MODEL, *, via=None, headers=None, **fields):
        messages = [{"role": "user", "content": text}]
        return (via or self.corral).chat(model, self.headers | (headers or {}), **{"messages": messages, **fields})

    def usage(self):
        (row,) = self.corral.get(f"/usage?by=key&key={self.name}")["usage"] or [{}]
        return tuple(row.get(name) for name in ("requests", "prompt_tokens", "output_tokens", "estimated_requests"))


@pytest.fixture
def team():
    return Team
