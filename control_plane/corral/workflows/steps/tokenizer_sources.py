"""Where a worker's tokenizer comes from."""

import asyncio
import os
from pathlib import Path

from corral.domain.engine_errors import EngineError, TransportError
from corral.domain.specs import ModelSpec
from corral.domain.workers import ServedModel, ToolFormatFound
from corral.engines.base import Engine
from corral.prompts import bundle
from corral.prompts.bundle import Files, TokenizerError
from corral.prompts.parser_config import detect_parsers
from corral.prompts.tokenizer import Tokenizer


async def find_tokenizer(engine: Engine, model: ServedModel, spec: ModelSpec | None) -> tuple[bytes, str]:
    """A bundle that is known to load, and its source.

    The spec's path wins. Otherwise the worker's own copy comes first, since the path that it reports may
    hold other files on this machine.
    """
    template = spec.chat_template if spec else None
    failures = []
    if engine.takes_token_ids and not (spec and spec.tokenizer_path):
        try:
            archive = await engine.fetch_tokenizer()
            return await asyncio.to_thread(lambda: _checked(bundle.from_archive(archive), template)), "worker"
        except TransportError:
            raise
        except (EngineError, TokenizerError) as error:
            failures.append(f"from the worker: {error}")
    if path := model.tokenizer_path:
        try:
            return await asyncio.to_thread(_from_path, path, template)
        except TokenizerError as error:
            failures.append(f"from {path}: {error}")
    raise TokenizerError(
        f"no usable tokenizer for {model.id} ({'; '.join(failures)}). "
        "Set tokenizer_path in the worker's `models` to a folder or a hub name"
    )


def _from_path(path: str, template: str | None) -> tuple[bytes, str]:
    local = Path(path.removesuffix("/tokenizer.json"))
    if os.access(local, os.R_OK) and local.is_dir():
        return _checked(bundle.from_folder(local), template), "folder"
    if path.startswith(("/", ".")):
        raise TokenizerError("no such folder on the control plane's machine")
    return _checked(bundle.from_hub(path), template), "hub"


def _checked(files: Files, template: str | None) -> bytes:
    if template:
        files = bundle.with_template(files, template)
    Tokenizer(files)
    return bundle.pack(files)


def tool_format_of(packed: bytes, model: ServedModel) -> ToolFormatFound:
    """What routers will find for themselves, for operators to see."""
    tokenizer = Tokenizer(bundle.unpack(packed))
    parsers = detect_parsers(tokenizer, model.engine_name, model.tool_parser, model.reasoning_parser)
    example = parsers.tools.example if parsers.tools else None
    return ToolFormatFound(parsers.tool_format_name, example, parsers.is_proven)
