"""One commit of a repository on the Hugging Face hub, as a folder in the hub client's cache."""

import errno
import glob
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RepositoryNotFoundError
from huggingface_hub.utils import tqdm

from specdec.errors import SpecdecError

log = logging.getLogger(__name__)

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "merges.txt"]
_LOG_IN = "If it is gated or private, get access on its page, then log in with `hf auth login` or set HF_TOKEN."
_PATIENCE_SECONDS = 10
_UNWRITABLE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR)


class Snapshot:
    """The revision is looked up once, with the small files. Later downloads name the commit that it gave."""

    def __init__(self, repository: str, revision: str | None, files: Sequence[str] = ()) -> None:
        """`files` are downloaded in place of the small ones."""
        self._repository = repository
        first, patterns = (files[0], [*map(glob.escape, files)]) if files else ("config.json", _SMALL_FILES)
        cached = None
        try:
            cached = huggingface_hub.try_to_load_from_cache(repository, first, revision=revision)
            self.folder = self._download(revision, patterns, ignored=None if files else "*/*")
        except Exception as error:  # the hub client lets its transport's own errors through
            # A copy that another program cached may lack only files that nothing here reads.
            if not (isinstance(error, LocalEntryNotFoundError) and isinstance(cached, str)):
                raise _unreachable(repository, revision, error) from error
            title = _title(repository, revision)
            log.warning("Using the cached files of %s, which may not be all of them. %s", title, _reason(error))
            self.folder = Path(cached).parents[first.count("/")]
        self.commit = self.folder.name

    def fetch(self, names: Sequence[str]) -> None:
        """Download those of these files that the commit has."""
        if missing := [name for name in names if not (self.folder / name).is_file()]:
            try:
                # The client warns when nothing matches, and config.json always does.
                self._download(self.commit, ["config.json", *map(glob.escape, missing)])
            except Exception as error:
                raise SpecdecError(
                    f"{missing[0]} of {self._repository} could not be fetched from the hub: {_reason(error)}"
                ) from error

    def refusal(self) -> str | None:
        """Why the hub does not answer, if it does not. The client then serves its cache without a word."""
        try:
            huggingface_hub.HfApi().model_info(self._repository, revision=self.commit, timeout=_PATIENCE_SECONDS)
        except Exception as error:
            return _reason(error)
        return None

    def _download(self, revision: str | None, patterns: list[str], ignored: str | None = None) -> Path:
        folder = huggingface_hub.snapshot_download(
            self._repository, revision=revision, allow_patterns=patterns, ignore_patterns=ignored, tqdm_class=_LateBar
        )
        return Path(folder)


def list_files(repository: str, revision: str | None) -> list[str]:
    """Where the hub does not answer, those in the cache."""
    try:
        info = huggingface_hub.HfApi().model_info(repository, revision=revision, timeout=_PATIENCE_SECONDS)
        return [each.rfilename for each in info.siblings or ()]
    except Exception as error:
        with suppress(Exception):
            folder = huggingface_hub.snapshot_download(
                repository, revision=revision, allow_patterns=[], local_files_only=True
            )
            return [path.relative_to(folder).as_posix() for path in Path(folder).rglob("*")]
        raise _unreachable(repository, revision, error) from error


def _title(repository: str, revision: str | None) -> str:
    return repository + (f" at revision {revision!r:.100}" if revision else "")


def _unreachable(repository: str, revision: str | None, error: BaseException) -> SpecdecError:
    title = _title(repository, revision)
    return SpecdecError(
        f"{title} is not a folder, and could not be fetched from the Hugging Face hub: {_reason(error)}"
    )


def _reason(error: BaseException) -> str:
    """The hub's own words, or the connection's, on one line."""
    if isinstance(error, LocalEntryNotFoundError):  # it says only that the cache could not stand in
        error = error.__cause__ or error
    if isinstance(error, OSError) and error.errno in _UNWRITABLE:
        cache = huggingface_hub.constants.HF_HUB_CACHE
        return f"its cache, {cache}, cannot be written ({error.strerror}). Make room, or set HF_HUB_CACHE."
    words = " ".join(str(error).split())[:800] or type(error).__name__
    denied = isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403)
    return f"{words.rstrip('.')}." + (f" {_LOG_IN}" if denied or isinstance(error, RepositoryNotFoundError) else "")


class _LateBar(tqdm):
    """Shows only after a second, so that files which are small, cached or absent leave nothing on the terminal."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"delay": 1})

    def refresh(self, *args: Any, **options: Any) -> None:
        if not self.disable and time.time() >= self.start_t + self.delay:
            super().refresh(*args, **options)
