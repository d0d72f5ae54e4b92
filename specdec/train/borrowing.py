"""Starting a run with the answers of another, so that several methods can be tried for one target's work."""

from dataclasses import replace
from pathlib import Path

from specdec.errors import SpecdecError
from specdec.train.folder import RUN, Folder, Run, damaged, read_run
from specdec.train.shards import shard_name
from specdec.train.world import World


def lending_run(path: Path, fresh: Run) -> Folder:
    """The run in `path`, if its answers are those that `fresh` would collect. It is only ever read."""
    if not (path / RUN).is_file():
        raise SpecdecError(f"--answers-from {path} holds no training run.")
    run = read_run(path, fresh)
    if (run.target, run.data) != (fresh.target, fresh.data):
        raise SpecdecError(
            f"--answers-from {path} holds the answers of another target or to other prompts. "
            "Give the --model, --data and --chat of that run."
        )
    return Folder(path, run)


def borrow_answers(folder: Folder, lender: Folder, world: World) -> None:
    """The time that they took counts against the borrower's budget too."""
    theirs = lender.run
    if world.leads:
        for name in (shard_name(kind, at) for kind, count in theirs.shards.items() for at in range(count)):
            if not (lender.path / name).is_file():
                raise damaged(lender.path / name, "no such file")
            folder.link(name, lender.path / name)
        folder.run = replace(theirs, method=folder.run.method, seconds=theirs.answering_seconds, report=None)
        folder.save_run()
    folder.run = Run(**world.gather(vars(folder.run))[0])  # the lender may have gone on since the others looked
