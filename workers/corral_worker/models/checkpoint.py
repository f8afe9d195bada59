"""Finds a checkpoint in a folder, in the Hugging Face cache or on the hub, and reads its files."""

import io
import logging
import zipfile
from collections.abc import Sequence
from hashlib import blake2b
from pathlib import Path

from huggingface_hub import snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

from corral_worker.errors import StartupError, describe
from corral_worker.models.config import ModelConfig, read_json
from corral_worker.models.support import REFUSED_FILES

log = logging.getLogger(__name__)

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# What a router needs in order to template, tokenize and preprocess images.
METADATA_FILES = (
    *VOCABULARY_FILES,
    "added_tokens.json",
    "additional_chat_templates/tool_use.jinja",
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
# Hashing whole files would double the load time. Training changes nearly every weight, so samples are enough.
FINGERPRINT_SAMPLES, FINGERPRINT_SAMPLE_BYTES = 256, 256


class Checkpoint:
    """Weights are fetched only when asked for, so an unsupported model is refused before the download."""

    def __init__(self, model: str) -> None:
        self._model = model
        path = Path(model).expanduser()
        self.is_local = path.is_dir()
        if self.is_local:
            self.folder = path.resolve()
        else:
            self.folder = self._find_cached() or self._download([*METADATA_FILES, *REFUSED_FILES, WEIGHTS_INDEX])

    def weights(self) -> list[Path]:
        names = _weight_names(self.folder)
        if not self.is_local and not _all_exist(self.folder, names):
            log.info("downloading the weights of %s", self._model)
            self._download(names, revision=self.folder.name)  # a snapshot is named after its commit
        for name in names:
            if not (self.folder / name).is_file():
                raise StartupError(f"model {self._model} has no {name}; weights must be in safetensors")
        return [self.folder / name for name in names]

    def fingerprint(self, config: ModelConfig) -> str:
        """Identifies the checkpoint, so that workers of different ones refuse each other's embeddings and KV."""
        digest = blake2b(repr((config.rope_theta, config.rope_scaling, config.norm_eps)).encode(), digest_size=8)
        for path in self.weights():
            size = path.stat().st_size
            with path.open("rb", buffering=0) as file:
                for sample in range(FINGERPRINT_SAMPLES):
                    file.seek(size * sample // FINGERPRINT_SAMPLES)
                    digest.update(file.read(FINGERPRINT_SAMPLE_BYTES))
        return digest.hexdigest()

    def tokenizer_archive(self) -> bytes | None:
        """A ZIP for routers. It has no file times, so workers with the same files report the same hash."""
        if not _has_vocabulary(self.folder):
            return None
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name in METADATA_FILES:
                if (path := self.folder / name).is_file():
                    archive.writestr(zipfile.ZipInfo(name), path.read_bytes(), zipfile.ZIP_DEFLATED, 1)
        return buffer.getvalue()

    def _find_cached(self) -> Path | None:
        """A complete cached copy is used offline, so that a restart needs no network and keeps its revision."""
        try:
            config = try_to_load_from_cache(self._model, "config.json")
        except HFValidationError:
            raise self._not_found() from None
        if not isinstance(config, str):
            return None
        folder = Path(config).parent
        needed = ["tokenizer_config.json", *_weight_names(folder)]
        return folder if _has_vocabulary(folder) and _all_exist(folder, needed) else None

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


def _has_vocabulary(folder: Path) -> bool:
    return any((folder / name).is_file() for name in VOCABULARY_FILES)


def _all_exist(folder: Path, names: Sequence[str]) -> bool:
    return all((folder / name).is_file() for name in names)
