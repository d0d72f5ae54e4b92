"""Finding a model's files, in a folder or on the hub."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from specdec.common import checks
from specdec.common.textfiles import read_json_object
from specdec.errors import SpecdecError
from specdec.models.checkpoint.gguf import paths as gguf_paths
from specdec.models.checkpoint.hub import Snapshot, list_files

if TYPE_CHECKING:
    from specdec.models.checkpoint.gguf.header import Header

log = logging.getLogger(__name__)

_FORMATS = ("model.safetensors", "pytorch_model.bin")  # in transformers' order of preference
_INDEX = ".index.json"  # after a format's name: the list of its shards
_ADAPTER = "adapter_config.json"


class Checkpoint:
    """A model's folder. From the hub it is one commit, whose weights are downloaded only once they are asked for.

    Or it is a GGUF file with its splits, and then nothing else in `folder` belongs to it.
    """

    gguf: "Header | None" = None
    weight_names: tuple[str, ...] = _FORMATS  # to try in turn; a quantized format may have its own

    def __init__(
        self, name: str, revision: str | None = None, wanted: Callable[[str], bool] = lambda tensor: True
    ) -> None:
        """Shards that hold no `wanted` tensor need not be there, and are not downloaded."""
        self.name, self.revision, self.wanted = name, revision, wanted
        self._snapshot, self.folder, gguf_files = _locate(name, revision)
        self.commit = self._snapshot.commit if self._snapshot else None
        if revision and not self._snapshot:
            log.warning("%s is a folder, so the revision %.100r does not apply to it.", name, revision)
        self.config = self._open_gguf(gguf_files) if gguf_files else self._read_config()

    def has_file(self, name: str) -> bool:
        return bool(self._find(name))

    def _read_config(self) -> dict[str, Any]:
        if not (self.folder / "config.json").is_file():
            if (self.folder / _ADAPTER).is_file():
                raise SpecdecError(
                    f"{self.name} is a PEFT adapter, not a whole model. Merge it into its base model first."
                )
            if self._snapshot:
                hint = f" (name a GGUF file as {self.name}:Q4_K_M or {self.name}/FILE.gguf)"
                raise self._lacking("has no config.json" + hint * ("gguf" in self.name.lower()))
            raise SpecdecError(
                f"{self.name} is not a model: it is no folder with a config.json in it, and no GGUF file."
            )
        return read_json_object(self.folder / "config.json")

    def _open_gguf(self, names: list[str]) -> dict[str, Any]:
        from specdec.models.checkpoint.gguf import config, header

        if missing := [name for name in names if not (self.folder / name).is_file()]:
            raise self._lacking(f"lacks the {'split' if len(names) > 1 else 'file'} {missing[0]}")
        self.weight_files = [self.folder / name for name in names]
        self.gguf = header.Header.read(self.name, self.weight_files)
        self.generation_config = config.generation_config(self.gguf)
        return config.model_config(self.gguf)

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

    @cached_property
    def weight_files(self) -> list[Path]:
        """The files that transformers would read. Where several hold a tensor, the last one's counts."""
        if (self.folder / _ADAPTER).is_file():
            log.warning("The PEFT adapter in %s is not applied. Unless it is merged already, merge it.", self.name)
        named = self.config.get("transformers_weights")
        if named is not None and not _is_inside(named):
            raise checks.refuse(f"transformers_weights of {self.name}", "a file in the model's folder", named)
        for whole in [named.removesuffix(_INDEX)] if named else self.weight_names:
            index = self.folder / (whole + _INDEX)
            if named != whole + _INDEX and (found := self._find(whole)):
                return self._companions(whole, index) + found
            if index.is_file():
                shards = self._shards(index)
                found = self._find(*shards)
                if missing := [shard for shard in shards if self.folder / shard not in found]:
                    raise self._lacking(f"lacks the weight file {missing[0]}")
                return found
        raise self._lacking(f"has no weights: there is no {named or ', no '.join(_FORMATS)}, nor an index of shards")

    def _companions(self, whole: str, index: Path) -> list[Path]:
        """An index beside the whole file is stale, unless it lists that file with others, such as an MTP head's."""
        with suppress(SpecdecError):
            if whole in self._weight_map(index).values():
                return self._find(*(shard for shard in self._shards(index) if shard != whole))
        return []

    def _shards(self, index: Path) -> list[str]:
        where = self._weight_map(index)
        return sorted({shard for tensor, shard in where.items() if self.wanted(tensor)} or set(where.values()))

    def _weight_map(self, index: Path) -> dict[str, str]:
        where = read_json_object(index).get("weight_map")
        if not isinstance(where, dict) or not all(map(_is_inside, where.values())):
            raise SpecdecError(f"{index} must map each tensor to a file in the model's folder.")
        return where

    def _find(self, *names: str) -> list[Path]:
        """Those of these files that the checkpoint has."""
        if self._snapshot:
            self._snapshot.fetch(names)
        return [self.folder / name for name in names if (self.folder / name).is_file()]

    def _lacking(self, lack: str) -> SpecdecError:
        if not self._snapshot:
            return SpecdecError(f"{self.name} {lack}. Download the model again.")
        if refusal := self._snapshot.refusal():
            return SpecdecError(f"The cached copy of {self.name} {lack}. The hub could not supply more: {refusal}")
        return SpecdecError(f"{self.name}, at commit {self.commit}, {lack}.")


def _locate(name: str, revision: str | None) -> tuple[Snapshot | None, Path, list[str]]:
    """The commit if there is one, the folder, and the files in it of a GGUF model."""
    if is_folder(name):
        path = Path(name).expanduser()
        file = gguf_paths.local_file(path)
        return (None, file.parent, gguf_paths.splits(file.name)) if file else (None, path, [])
    files = []
    if on_hub := gguf_paths.HubName.parse(name):
        name = on_hub.repository
        files = gguf_paths.splits(on_hub.file or on_hub.choose(list_files(name, revision)))
    snapshot = Snapshot(name, revision, files)
    return snapshot, snapshot.folder, files


def is_folder(name: str) -> bool:
    """Whether `name` is a path on this machine, and not a hub repository."""
    try:
        exists = Path(name).expanduser().exists()
    except (OSError, ValueError, RuntimeError) as error:
        raise SpecdecError(f"Cannot open the model {name!r:.200}: {error.__class__.__name__}.") from error
    if exists or gguf_paths.HubName.parse(name):
        return exists
    if name.endswith(".gguf") and (name.count("/") != 1 or Path(name).parent.is_dir()):
        raise SpecdecError(f"The model file {name} does not exist.")
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise SpecdecError(f"The model folder {name} does not exist.")
    return False


def _is_inside(name: object) -> bool:
    return (
        isinstance(name, str) and 0 < len(name) < 256 and not PurePath(name).anchor and ".." not in PurePath(name).parts
    )
