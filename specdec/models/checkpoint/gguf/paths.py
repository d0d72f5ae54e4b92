"""Which GGUF files a model's name stands for."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from specdec.errors import SpecdecError

MAX_SPLITS = 1024

_SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
_ON_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+\.gguf)|:([\w-]+))")


class HubName(NamedTuple):
    """`owner/repo/file.gguf`, or `owner/repo:Q4_K_M`."""

    repository: str
    file: str | None
    type: str | None

    @classmethod
    def parse(cls, name: str) -> "HubName | None":
        """A path that starts in a folder on this machine is no hub name."""
        match = _ON_HUB.fullmatch(name)
        if not match or ".." in PurePosixPath(name).parts or (match[2] and Path(match[1]).is_dir()):
            return None
        return cls(*match.groups())

    def choose(self, files: Iterable[str]) -> str:
        """The repository's one model of this type."""
        models, ending = _models(files), re.compile(rf"(^|[-._/]){self.type}\.gguf$", re.IGNORECASE)
        found = [name for name in models if ending.search(_SPLIT.sub("", name))]
        if len(found) != 1:
            raise SpecdecError(
                f"{self.repository} has {len(found) or 'no'} GGUF files of the type {self.type}. Name one as "
                f"{self.repository}/FILE.gguf, out of {found or models!r:.800}."
            )
        return found[0]


def local_file(path: Path) -> Path | None:
    """`path` if it is a GGUF file, or the only model in a folder of them."""
    if path.is_file():
        return path if path.suffix.lower() == ".gguf" or _has_magic(path) else None
    if (path / "config.json").is_file():
        return None
    models = _models(file.name for file in path.glob("*.gguf"))
    if len(models) > 1:
        raise SpecdecError(f"{path} holds {len(models)} GGUF models. Name one of them: {models!r:.800}.")
    return path / models[0] if models else None


def splits(name: str) -> list[str]:
    """All the files of the model that has a file of this name, in order."""
    if not (match := _SPLIT.search(name)):
        return [name]
    if not 1 <= int(match[1]) <= int(match[2]) <= MAX_SPLITS:
        raise SpecdecError(f"{name} is not the name of a split: they are numbered from 1 to at most {MAX_SPLITS}.")
    return [_SPLIT.sub(rf"-{number:05}-of-\2", name) for number in range(1, int(match[2]) + 1)]


def _models(files: Iterable[str]) -> list[str]:
    """The first file of each. An `mmproj` file is a vision tower."""
    named = (name for name in files if name.endswith(".gguf") and "mmproj" not in name.lower())
    return sorted({_SPLIT.sub(r"-00001-of-\2", name) for name in named})


def _has_magic(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    except OSError:
        return False
