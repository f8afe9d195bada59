"""For an engine that holds a grammar back until its reasoning parser has seen a thought end, as vLLM does."""

from collections.abc import Sequence

from corral.domain.engine_errors import Unsupported
from corral.prompts.tokenizer import Tokenizer


def has_closed_thought(ids: Sequence[int], tokenizer: Tokenizer, think_tags: tuple[str, str] | None) -> bool:
    """Whether the prompt's last turn has one, so that such an engine constrains from the first token."""
    if think_tags is None:
        return False
    opener, closer = map(tokenizer.token_id, think_tags)
    special = tokenizer.hidden_tokens()
    # A special token may begin a turn, and the engine looks no further back than that.
    last_mark = next((token for token in reversed(ids) if token in special or token in (opener, closer)), None)
    return closer is not None and last_mark == closer


def empty_thought(think_tags: tuple[str, str]) -> str:
    """As the templates of reasoning models write it, when thinking is off."""
    return f"{think_tags[0]}\n\n{think_tags[1]}\n\n"


def ignored_grammar(param: str) -> Unsupported:
    return Unsupported(
        f"The engine would ignore {param}: it has a reasoning parser, and constrains output only after a thought has "
        "ended. End the thought in the prompt, or launch the engine without --reasoning-parser",
        param=param,
    )
