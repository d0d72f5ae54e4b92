"""From a config to a loaded model, on as many ranks as it asks for."""

import torch

from specdec.config import EngineConfig
from specdec.parallel.launcher import Launcher, Torchrun, under_torchrun
from specdec.parallel.ranks import Ranks
from specdec.parallel.subprocesses import Subprocesses
from specdec.worker.loading import Loaded, load, unload


def start(config: EngineConfig) -> Loaded:
    """Under torchrun this returns on rank 0 alone. The others exit when that one closes the model."""
    if config.tensor_parallel_size == 1:
        return load(config)
    if not under_torchrun():
        return lead(config)
    launcher = Torchrun(config.tensor_parallel_size)
    if launcher.info.rank == 0:
        return _join(config, launcher)[0]
    follow(config, launcher)
    raise SystemExit(0)


def lead(config: EngineConfig) -> Loaded:
    """As rank 0, starting the others on this machine once all checks have passed."""
    return _join(config, Subprocesses(config))[0]


def follow(config: EngineConfig, launcher: Launcher) -> None:
    loaded, ranks = _join(config, launcher)
    try:
        with torch.inference_mode(False):
            ranks.follow(loaded.runner, loaded.backend.capabilities.overlap)
    finally:
        unload(loaded.backend, loaded.registry, ranks)


def _join(config: EngineConfig, launcher: Launcher) -> tuple[Loaded, Ranks]:
    ranks = Ranks(launcher)
    try:
        with ranks.together():
            if not isinstance(launcher, Subprocesses):
                ranks.meet()  # They are running already, and should hear of a refusal that only this one makes.
            return load(config, team=ranks), ranks
    except BaseException:
        ranks.close()
        raise
