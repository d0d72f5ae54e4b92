"""Fixing a config's hub models at commits, for work that opens them more than once or in several processes."""

from collections.abc import Mapping
from dataclasses import replace

from specdec.config import EngineConfig
from specdec.models.checkpoint.files import Checkpoint, is_folder

Commits = Mapping[str, tuple[str, str | None]]  # "target" and "drafter" -> its name, and its commit if it has one


def pinned(config: EngineConfig) -> EngineConfig:
    """`config`, with each revision replaced by the commit that it names now."""
    return at_commits(config, commits(config))


def commits(config: EngineConfig) -> Commits:
    found = {"target": (config.model, _commit(config.model, config.revision))}
    if (drafter := config.speculative_config) and (model := drafter.checkpoint):
        same = model == config.model and drafter.revision in (None, config.revision)
        found["drafter"] = found["target"] if same else (model, _commit(model, drafter.revision))
    return found


def at_commits(config: EngineConfig, found: Commits) -> EngineConfig:
    """A model that `found` knows by another name, such as a folder on another machine, is left as it is."""

    def revision(role: str, model: str | None, asked: str | None) -> str | None:
        name, commit = found.get(role, (None, None))
        return commit if commit and name == model else asked

    if drafter := config.speculative_config:
        drafter = replace(drafter, revision=revision("drafter", drafter.model, drafter.revision))
    return replace(config, revision=revision("target", config.model, config.revision), speculative_config=drafter)


def _commit(model: str, revision: str | None) -> str | None:
    return None if is_folder(model) else Checkpoint(model, revision).commit
