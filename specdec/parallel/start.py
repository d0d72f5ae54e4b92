"""From a config to an executor, on as many ranks as it asks for."""

from contextlib import closing

from specdec.config import EngineConfig
from specdec.parallel.executor import ParallelExecutor
from specdec.parallel.launcher import Launcher, Torchrun, under_torchrun
from specdec.parallel.ranks import Ranks
from specdec.parallel.subprocesses import Subprocesses
from specdec.worker.loading import load
from specdec.worker.revisions import at_commits, commits, pinned
from specdec.worker.worker import LocalExecutor


def start(config: EngineConfig) -> LocalExecutor:
    """Under torchrun this returns on rank 0 alone. The others exit when that one closes the model."""
    if config.tensor_parallel_size == 1:
        return LocalExecutor(load(config))
    if not under_torchrun():
        return lead(config)
    launcher = Torchrun(config.tensor_parallel_size)
    if launcher.info.rank == 0:
        return _join(config, launcher)
    follow(config, launcher)
    raise SystemExit(0)


def lead(config: EngineConfig) -> ParallelExecutor:
    """As rank 0, starting the others on this machine once all checks have passed."""
    config = pinned(config)
    return _join(config, Subprocesses(config))


def follow(config: EngineConfig, launcher: Launcher) -> None:
    with closing(_join(config, launcher)) as executor:
        executor.follow()


def _join(config: EngineConfig, launcher: Launcher) -> ParallelExecutor:
    ranks = Ranks(launcher)
    try:
        with ranks.together():
            if not isinstance(launcher, Subprocesses):
                ranks.meet()  # They are running already, and should hear of a refusal that only this one makes.
            if isinstance(launcher, Torchrun):
                config = at_commits(config, ranks.from_leader(lambda: commits(config)))
            return ParallelExecutor(load(config, peers=ranks), ranks)
    except BaseException:
        ranks.close()
        raise
