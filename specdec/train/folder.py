"""The output folder: the head at the top, and in `training/` all that a run needs to go on."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from specdec.common.textfiles import read_json_object
from specdec.errors import SpecdecError
from specdec.train.world import World

FORMAT_VERSION = 2
CONFIG, WEIGHTS, WORK = "config.json", "model.safetensors", "training"
RUN, CHECKPOINT = f"{WORK}/run.json", f"{WORK}/checkpoint.safetensors"
_LOCK, _PARTIAL = f"{WORK}/lock", f"{WORK}/partial"


@dataclass
class Run:
    """The contents of run.json. A later format may add fields with defaults, and never drops or redefines one."""

    model: str
    target: str  # a fingerprint of its weights
    data: str | None  # a fingerprint of the prompts
    taps: list[int]
    seconds: float = 0  # spent in all
    answering_seconds: float = 0
    asked: int = 0
    unanswered: list[int] = field(default_factory=list)
    exhausted: bool = False  # every prompt has been answered
    answers: int = 0
    tokens: int = 0
    shard_bytes: int = 0
    shards: dict[str, int] = field(default_factory=lambda: {"train": 0, "held-out": 0})
    report: dict[str, Any] | None = None  # of the last budget that was seen through
    method: str = "eagle3"  # the only one in format 1
    format_version: int = FORMAT_VERSION


class Folder:
    """Each file is replaced in one step, and run.json names a shard only once that is whole."""

    def __init__(self, path: Path, run: Run, rank: int = 0) -> None:
        self.path, self.run, self._rank = path, run, rank

    def save_run(self) -> None:
        """Every rank keeps the same `run`, and the first writes it."""
        if self._rank == 0:
            self.write_json(RUN, asdict(self.run))

    def write_json(self, name: str, value: dict[str, Any]) -> None:
        self._replace(name, lambda path: path.write_text(json.dumps(value, indent=2) + "\n"))

    def write_tensors(self, name: str, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
        on_host = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
        self._replace(name, lambda path: save_file(on_host, path, {"format": "pt", **(metadata or {})}))

    def read_tensors(self, name: str, *keys: str) -> tuple[dict[str, Tensor], dict[str, str]]:
        """`keys`, or all tensors, and the metadata."""
        try:
            with safe_open(self.path / name, "pt") as file:
                return {key: file.get_tensor(key) for key in keys or file.keys()}, file.metadata() or {}
        except (SafetensorError, OSError) as error:
            raise damaged(self.path / name, error) from error

    def link(self, name: str, original: Path) -> None:
        """Take another run's file, which never changes. It is copied only where it cannot be linked."""
        try:
            os.link(original, self.path / name)
        except OSError:
            self._replace(name, lambda path: shutil.copyfile(original, path))

    def remove_partial_files(self) -> None:
        for leftover in (self.path / _PARTIAL).iterdir():
            leftover.unlink()

    def _replace(self, name: str, write: Callable[[Path], object]) -> None:
        # safetensors puts a temporary file of its own beside this one.
        partial = self.path / _PARTIAL / f"file{self._rank or ''}"
        try:
            write(partial)
            partial.chmod(partial.parent.stat().st_mode & 0o666)
            with open(partial, "rb+") as file:
                os.fsync(file.fileno())
            partial.replace(self.path / name)
        except (SafetensorError, OSError) as error:
            with suppress(OSError):
                self.remove_partial_files()
            raise SpecdecError(
                f"Cannot write {self.path / name}: {getattr(error, 'strerror', None) or error}. "
                "What was saved before is whole. Make room, then run the same command to resume."
            ) from error


@contextmanager
def open_folder(path: Path, fresh: Run, world: World) -> Iterator[Folder]:
    """Start `fresh` in an empty folder, or resume the same run. Anything else is refused and left as it is."""
    if world.leads:
        with _locked(path, fresh) as folder:
            world.gather(None)  # the others may look now
            world.gather(None)  # and they have
            yield folder
        return
    world.gather(None)
    if not (run := _stored_run(path, fresh)):
        raise SpecdecError(f"Rank {world.rank} finds no run in {path}. --output must be a folder that all ranks share.")
    world.gather(None)
    yield Folder(path, run, world.rank)


@contextmanager
def _locked(path: Path, fresh: Run) -> Iterator[Folder]:
    try:
        _stored_run(path, fresh)
        (path / _PARTIAL).mkdir(parents=True, exist_ok=True)
        lock = FileLock(path / _LOCK).acquire(timeout=0)
    except Timeout:
        raise SpecdecError(f"Another run is training in {path}. Wait for it, or choose another --output.") from None
    except (OSError, ValueError) as error:
        raise SpecdecError(f"Cannot use {path} as the output: {getattr(error, 'strerror', None) or error}.") from error
    with lock:
        folder = Folder(path, _stored_run(path, fresh) or fresh)  # another run may have ended since the first look
        folder.remove_partial_files()
        folder.save_run()
        yield folder


def check_version(path: Path, version: object) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise SpecdecError(
            f"{path} has format version {version!r:.40}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade specdec-hal, or choose another --output."
        )


def damaged(path: Path, cause: object) -> SpecdecError:
    return SpecdecError(f"{path} is missing or damaged ({cause}). Restore it, or start afresh with another --output.")


def read_run(path: Path, fresh: Run) -> Run:
    """In today's format. Each field must have the type that it has in `fresh`."""
    stored = read_json_object(path / RUN)
    if "format_version" not in stored:
        raise _occupied(path, RUN)
    check_version(path / RUN, stored["format_version"])
    try:
        run = Run(**stored)
    except TypeError as error:
        raise damaged(path / RUN, error) from error
    for name, default in asdict(fresh).items():
        kind = int | float if isinstance(default, int | float) else type(default)
        if name not in ("data", "report") and not isinstance(getattr(run, name), kind):
            raise damaged(path / RUN, f"{name} is {getattr(run, name)!r:.40}")
    return replace(run, format_version=FORMAT_VERSION)


def _stored_run(path: Path, fresh: Run) -> Run | None:
    if not (path / RUN).is_file():
        _check_empty(path)
        return None
    run = read_run(path, fresh)
    if run.target != fresh.target:
        raise SpecdecError(f"{path} holds a run for another target, {run.model!r:.200}. Choose another --output.")
    if run.method != fresh.method:
        raise SpecdecError(
            f"{path} holds a run of --method {run.method:.40}, not {fresh.method}. Give that, or another --output."
        )
    if run.data != fresh.data:
        raise SpecdecError(
            f"{path} holds a run on other prompts. Give the same --data and --chat as before, or another --output."
        )
    return run


def _check_empty(path: Path) -> None:
    """A run that was killed before it wrote run.json leaves only these."""
    ours = {path / WORK, path / _LOCK, path / _PARTIAL, path / _PARTIAL / "file"}
    if path.exists() and not path.is_dir():
        raise SpecdecError(f"{path} is a file. --output must be a new or empty folder.")
    if other := next((entry for entry in path.rglob("*") if entry not in ours), None):
        raise _occupied(path, str(other.relative_to(path)))


def _occupied(path: Path, entry: str) -> SpecdecError:
    return SpecdecError(
        f"{path} holds something other than a training run ({entry!r:.80}). Choose a new or empty --output."
    )
