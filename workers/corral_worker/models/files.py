"""Finds a model's files, in a folder, in the hub's cache or on the hub."""

import logging
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

from corral_worker.errors import StartupError, describe
from corral_worker.models.config import read_json

log = logging.getLogger(__name__)

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# What a router needs in order to template, tokenize and preprocess images.
METADATA_FILES = (
    *VOCABULARY_FILES,
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
)


def has_vocabulary(folder: Path) -> bool:
    return any((folder / name).is_file() for name in VOCABULARY_FILES)


class ModelFiles:
    """Weights are fetched only when asked for, so an unsupported model is refused before the download."""

    def __init__(self, model: str) -> None:
        self._model = model
        path = Path(model).expanduser()
        self.is_local = path.is_dir()
        if self.is_local:
            self.folder = path.resolve()
        else:
            self.folder = self._cached_whole() or self._download([*METADATA_FILES, WEIGHTS_INDEX])

    def weights(self) -> list[Path]:
        names = _weight_names(self.folder)
        if not self.is_local and not _all_exist(self.folder, names):
            log.info("downloading the weights of %s", self._model)
            self._download(names, revision=self.folder.name)  # a snapshot is named after its commit
        for name in names:
            if not (self.folder / name).is_file():
                raise StartupError(f"model {self._model} has no {name}; weights must be in safetensors")
        return [self.folder / name for name in names]

    def _cached_whole(self) -> Path | None:
        """A whole copy is used without asking the hub: a restart needs no network and changes no weights."""
        try:
            config = try_to_load_from_cache(self._model, "config.json")
        except HFValidationError:
            raise self._not_found() from None
        if not isinstance(config, str):
            return None
        folder = Path(config).parent
        needed = ["tokenizer_config.json", *_weight_names(folder)]
        return folder if has_vocabulary(folder) and _all_exist(folder, needed) else None

    def _download(self, names: Sequence[str], revision: str | None = None) -> Path:
        try:
            return Path(snapshot_download(self._model, revision=revision, allow_patterns=list(names)))
        except GatedRepoError as error:
            raise StartupError(f"model {self._model} is gated; set HF_TOKEN to a token with access") from error
        except (HFValidationError, RepositoryNotFoundError) as error:
            raise self._not_found() from error
        except Exception as error:  # the hub's client lets its HTTP library's errors through
            raise StartupError(
                f"model {self._model} is not a folder, and downloading it failed: {describe(error)}"
            ) from error

    def _not_found(self) -> StartupError:
        return StartupError(f"model {self._model} not found: it is neither a folder nor on the hub")


def _weight_names(folder: Path) -> list[str]:
    index = folder / WEIGHTS_INDEX
    if (folder / WEIGHTS).is_file() or not index.is_file():
        return [WEIGHTS]
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise StartupError(f"{index} has no weight_map")
    return sorted(set(shards.values()))


def _all_exist(folder: Path, names: Sequence[str]) -> bool:
    return all((folder / name).is_file() for name in names)
