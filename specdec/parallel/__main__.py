"""A worker, as `Subprocesses` starts it. Rank 0 reports its mistakes and its warnings."""

import logging
import os
import sys
from pathlib import Path

from specdec.errors import SpecdecError
from specdec.parallel.start import follow
from specdec.parallel.subprocesses import Subprocess

logging.disable(logging.WARNING)
folder, rank, leader = sys.argv[1:]
worker = Subprocess(Path(folder), int(rank), int(leader))
try:
    follow(worker.config, worker)
except SpecdecError as error:
    sys.exit(f"Rank {rank}: {error}" if worker.missing() else 1)
os._exit(0)  # Rank 0 is waiting, and unloading torch takes seconds.
