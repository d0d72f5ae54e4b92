"""Finding a model's files, in a folder or on the hub."""

import logging
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.utils import tqdm

from specdec.common import checks
from specdec.common.textfiles import read_json_object
from specdec.errors import SpecdecError

log = logging.getLogger(__name__)

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "merges.txt"]
_INDEX = "model.safetensors.index.json"


class _NoBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})


class Checkpoint:
    """A model's folder. From the hub, weights are downloaded only once they are asked for."""

    def __init__(self, name: str, wanted: Callable[[str], bool] = lambda tensor: True) -> None:
        """Shards that hold no `wanted` tensor need not be there, and are not downloaded."""
        self.name, self._wanted = name, wanted
        path = Path(name).expanduser()
        try:
            self._on_hub = not path.exists()
        except (OSError, ValueError) as error:
            raise SpecdecError(f"Cannot open the model {name!r:.200}: {error.__class__.__name__}.") from error
        self.folder = self._download(_SMALL_FILES, quiet=True) if self._on_hub else path
        if not (self.folder / "config.json").is_file():
            raise SpecdecError(f"{name} is not a model: it is no folder with a config.json in it.")
        self.config = read_json_object(self.folder / "config.json")

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        path = self.folder / "generation_config.json"
        return read_json_object(path) if path.is_file() else {}

    @property
    def eos_token_ids(self) -> frozenset[int]:
        """Those of every config: chat models often name their end-of-turn token in only one."""
        configs = self.config, self.config.get("text_config"), self.generation_config
        given = [config.get("eos_token_id") for config in configs if isinstance(config, dict)]
        listed = [token for ids in given for token in (ids if isinstance(ids, list) else [ids])]
        name = f"An eos_token_id of {self.name}"
        return frozenset(checks.integer(name, token, -1, 2**31 - 1) for token in listed if token is not None)

    def find(self, *names: str) -> list[Path]:
        """Those of these files that the checkpoint has."""
        cached = all((self.folder / name).is_file() for name in names)
        folder = self._download(list(names), quiet=cached) if self._on_hub else self.folder
        return [folder / name for name in names if (folder / name).is_file()]

    @cached_property
    def weight_files(self) -> list[Path]:
        """The safetensors files, if there are any."""
        if not (self.folder / _INDEX).is_file():
            return self.find("model.safetensors")
        where = read_json_object(self.folder / _INDEX).get("weight_map")
        if not isinstance(where, dict) or not all(isinstance(n, str) and Path(n).name == n for n in where.values()):
            raise SpecdecError(f"{self.folder / _INDEX} must map each tensor to a file in the same folder.")
        shards = sorted({shard for tensor, shard in where.items() if self._wanted(tensor)} or set(where.values()))
        found = self.find(*shards)
        if not found and (whole := self.find("model.safetensors")):  # a fine-tune, with its base model's index
            return whole
        if missing := sorted(set(shards) - {path.name for path in found}):
            raise SpecdecError(f"{self.name} lacks the weight file {missing[0]}. Download the model again.")
        return found

    def _download(self, patterns: list[str], quiet: bool) -> Path:
        if self.name.startswith((".", "/", "~")) or self.name.count("/") > 1:
            raise SpecdecError(f"The model folder {self.name} does not exist.")
        bar = _NoBar if quiet else None
        try:
            return Path(huggingface_hub.snapshot_download(self.name, allow_patterns=patterns, tqdm_class=bar))
        except Exception as error:  # the hub client lets its transport's own errors through
            cause = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
            # Offline, a copy that another program cached may lack only files that nothing here reads.
            if cached := getattr(error, "snapshot_path", None):
                log.warning("Using the cached files of %s. %s", self.name, cause)
                return Path(cached)
            raise SpecdecError(
                f"{self.name} is not a folder, and could not be fetched from the Hugging Face hub: {cause}"
            ) from error
