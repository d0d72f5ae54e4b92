import json
import os
import shutil
from pathlib import Path

import pytest


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    """Installs `hal_faulty.py`, for child processes too. Gives the flags that choose it with some options."""
    site = tmp_path / "site"
    package = site / "hal_faulty-2.5.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Name: hal-faulty\nVersion: 2.5\n")
    (package / "entry_points.txt").write_text("[specdec_hal]\nfaulty = hal_faulty\n")
    shutil.copy(Path(__file__).with_name("hal_faulty.py"), site)
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)  # where a core dump would go
    return lambda **options: ["--backend", "faulty", "--backend-options", json.dumps({"folder": ".", **options})]
