"""Links installed packages into another environment: `python -m tests.support.borrow SITE_PACKAGES NAME...`."""

import sys
import sysconfig
from importlib import metadata
from pathlib import Path

if __name__ == "__main__":
    packages, *names = sys.argv[1:]
    for name in names:
        (installed,) = metadata.distributions(name=name, path=[sysconfig.get_path("purelib")])
        for top in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            Path(packages, top).symlink_to(installed.locate_file(top))
