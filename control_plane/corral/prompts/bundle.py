"""A tokenizer bundle: the model files that a router needs, packed into one stored value."""

import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from corral.domain.errors import CorralError

#: Only images need these, so an unreadable one does not stop text requests.
MODEL_FILE_NAMES = ("config.json", "preprocessor_config.json", "processor_config.json")
_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
FILE_NAMES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    _TOOL_TEMPLATE,
    "generation_config.json",
    *MODEL_FILE_NAMES,
)
_MAX_FILE_BYTES = 128 << 20
_TEMPLATE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".json")

Files = dict[str, bytes]


class TokenizerError(CorralError):
    """A tokenizer could not be found or read."""


def pack(files: Mapping[str, bytes]) -> bytes:
    """Equal files give equal bytes, so that workers of one model share a bundle."""
    return msgspec.msgpack.encode(files, order="deterministic")


def unpack(bundle: bytes) -> Files:
    return msgspec.msgpack.decode(bundle, type=Files)


def from_folder(folder: Path) -> Files:
    files = {}
    for name in FILE_NAMES:
        try:
            if (folder / name).is_file():
                files[name] = (folder / name).read_bytes()
        except OSError as error:
            if name not in MODEL_FILE_NAMES:
                raise TokenizerError(str(error)) from None
    return files


def from_archive(archive: bytes) -> Files:
    """Reads known names into memory, so no path in the archive is ever followed."""
    try:
        with zipfile.ZipFile(io.BytesIO(archive)) as opened:
            members = [member for member in opened.infolist() if member.filename in FILE_NAMES]
            if sum(member.file_size for member in members) > _MAX_FILE_BYTES:
                raise TokenizerError(f"the archive unpacks to more than {_MAX_FILE_BYTES >> 20} MiB")
            return {member.filename: opened.read(member) for member in members}
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
        raise TokenizerError(f"the archive cannot be read: {error}") from None


def from_hub(name: str) -> Files:
    # Imported late: few fleets need it, and it is slow to load.
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    try:
        return from_folder(Path(snapshot_download(name, allow_patterns=list(FILE_NAMES))))
    except Exception as error:  # the hub's client has no one base class for its failures
        raise TokenizerError(str(error).strip().partition("\n")[0] or repr(error)) from None


def with_template(files: Files, template: str) -> Files:
    """Replace the chat template with the given text, or with that of the file that it names."""
    if template.endswith(_TEMPLATE_SUFFIXES):
        try:
            text = Path(template).read_text(encoding="utf-8-sig")
            template = json.loads(text)["chat_template"] if template.endswith(".json") else text
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise TokenizerError(f"the chat template {template} cannot be read: {error}") from None
    elif "{" not in template:
        raise TokenizerError(f"chat_template is neither Jinja text nor a file ending in {_TEMPLATE_SUFFIXES}")
    kept = {name: data for name, data in files.items() if name != _TOOL_TEMPLATE}
    return kept | {"chat_template.jinja": template.encode()}


def special_tokens(files: Files) -> dict[str, str]:
    """Tokens such as `bos_token`, which templates use by name."""
    config = read_json(files, "special_tokens_map.json") | read_json(files, "tokenizer_config.json")
    tokens = {name: value.get("content") if isinstance(value, dict) else value for name, value in config.items()}
    return {name: token for name, token in tokens.items() if name.endswith("_token") and isinstance(token, str)}


def eos_tokens(files: Files) -> list[int]:
    given = read_json(files, "generation_config.json").get("eos_token_id")
    return [token for token in (given if isinstance(given, list) else [given]) if isinstance(token, int)]


def template_sources(files: Files) -> dict[str, str]:
    """The chat templates by name: `default`, and for some models `tool_use` and `images`."""
    if "chat_template.jinja" in files:
        named = {"default": "chat_template.jinja", "tool_use": _TOOL_TEMPLATE}
        return {name: files[file].decode(errors="replace") for name, file in named.items() if file in files}
    given = (read_json(files, "chat_template.json") | read_json(files, "tokenizer_config.json")).get("chat_template")
    entries = given if isinstance(given, list) else [{"name": "default", "template": given}]
    # A vision model's processor has its own template, since the tokenizer's may handle only text.
    processor_template = read_json(files, "chat_template.json").get("chat_template")
    if isinstance(processor_template, str) and processor_template != given:
        entries = [*entries, {"name": "images", "template": processor_template}]
    return {
        entry["name"]: entry["template"]
        for entry in entries
        if isinstance(entry, dict)
        and entry.get("name") in ("default", "tool_use", "images")
        and isinstance(entry.get("template"), str)
    }


def read_json(files: Files, name: str) -> dict[str, Any]:
    try:
        return {key: value for key, value in json.loads(files.get(name, b"{}")).items() if value is not None}
    except (ValueError, AttributeError) as error:
        raise TokenizerError(f"{name} is not a JSON object: {error}") from None
