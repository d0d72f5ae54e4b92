"""A plugin whose `swiglu` goes wrong as its options say. A worker imports it, so it knows nothing of the tests."""

import ctypes
import getpass
import os
import platform
import subprocess
import sys
import threading
from pathlib import Path

import hal

stuck = False


def hang(folder):
    """Starts a process, as a kernel compiler would, and leaves both ids in the file `hung`."""
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], close_fds=False)
    (folder / "ids").write_text(f"{os.getpid()} {child.pid}")
    (folder / "ids").rename(folder / "hung")
    threading.Event().wait()


def stick(folder):
    global stuck
    stuck = True
    raise RuntimeError("illegal memory access")


def die(folder):
    (folder / "dead").touch()
    os.abort()


def tell(folder):
    raise RuntimeError(f"{getpass.getuser()}@{platform.node()}:{Path.home()}/kernels \x1b[2J[bold]")


FAULTS = {
    "segfault": lambda folder: ctypes.string_at(0),
    "abort": lambda folder: os.abort(),
    "exit": lambda folder: os._exit(0),
    "hang": hang,
    "stick": stick,
    "die": die,
    "tell": tell,
    "wrong": lambda folder: None,
}
DESCRIBE = {
    "own": lambda: {"chip": "Faulty 9", "driver": "1.2"},
    "text": "a faulty device",
    "list": lambda: ["chip"],
    "raises": lambda: 1 / 0,
    "aborts": os.abort,
}


class FaultyOps(hal.Ops):
    def __init__(self, faults, folder):
        self.faults, self.folder = faults, folder

    def swiglu(self, x):
        if stuck:
            raise RuntimeError("an earlier illegal memory access")
        if fault := self.faults.get(str(x.dtype).removeprefix("torch.")):
            print(f"about to {fault}")
            FAULTS[fault](self.folder)
            return super().swiglu(x) + 1
        return super().swiglu(x)


class Faulty(hal.Backend):
    """`faults` names a fault for each dtype that has one."""

    def __init__(self, folder, describe="own", **faults):
        self.describe = DESCRIBE[describe]
        self.ops = FaultyOps(faults, Path(folder))
        if (Path(folder) / "dead").exists():
            raise RuntimeError("the device fell off the bus")
        if "start" in faults:
            FAULTS[faults["start"]](Path(folder))
        with open(Path(folder) / "processes", "a") as file:
            print(os.getpid(), file=file)


@hal.hookimpl
def hal_backends():
    return [hal.BackendInfo("faulty", 1, -100, lambda: None, Faulty)]
