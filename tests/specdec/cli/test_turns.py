"""Typing and pasting at a real pseudo-terminal."""

import json
import os
import select
import signal
import subprocess
import sys
import termios

import psutil
import pytest

from tests.support.waiting import PATIENCE, until

# Tells of each turn on the descriptor that it is given. The longer gap keeps a busy machine from splitting a paste.
READER = """
import json, sys
from specdec.cli import turns
turns._PASTE_GAP = 0.2
for turn in turns.read_turns():
    print(json.dumps(turn), file=open(int(sys.argv[1]), "w", closefd=False), flush=True)
"""
PASTE = "  if x:\r\r\ty = 'é'\r/exit\rend"
PASTED = [PASTE.replace("\r", "\n"), False]


class Keyboard:
    def __init__(self, stdout):
        self._keys, terminal = os.openpty()
        reader, writer = os.pipe()
        self.process = subprocess.Popen(
            [sys.executable, "-c", READER, str(writer)],
            stdin=terminal,
            stdout=stdout or terminal,
            stderr=terminal,
            pass_fds=[writer],
            env=os.environ | {"TERM": "xterm", "LC_ALL": "C.UTF-8", "INPUTRC": os.devnull},
        )
        os.close(writer)
        self._terminal, self._turns, self._shown = terminal, os.fdopen(reader), b""

    def wait_for(self, text):
        while text.encode() not in self._shown:
            assert select.select([self._keys], [], [], PATIENCE)[0], self._shown
            self._shown += os.read(self._keys, 4096)
        self._shown = self._shown.partition(text.encode())[2]

    def type(self, text):
        self.wait_for("> ")
        os.write(self._keys, text.encode())

    def interrupt(self):
        """Once it waits for a key: Python's readline notices a signal only then."""
        until(lambda: psutil.Process(self.process.pid).status() == psutil.STATUS_SLEEPING)
        self.process.send_signal(signal.SIGINT)

    def turn(self):
        assert select.select([self._turns], [], [], PATIENCE)[0]
        return json.loads(self._turns.readline())

    def echoes(self):
        return bool(termios.tcgetattr(self._terminal)[3] & termios.ECHO)

    def close(self):
        self.process.kill()
        self.process.wait()
        self._turns.close()
        os.close(self._keys)
        os.close(self._terminal)


@pytest.fixture
def keyboard(request):
    made = Keyboard(getattr(request, "param", None))
    yield made
    made.close()


@pytest.mark.parametrize("keyboard", [None, subprocess.DEVNULL], ids=["shown", "redirected"], indirect=True)
def test_lines_that_arrive_together_are_one_turn(keyboard):
    keyboard.type(PASTE + "\r")
    assert keyboard.turn() == PASTED
    keyboard.type("/exit\r")
    assert keyboard.turn() == ["/exit", True]
    keyboard.type("\x04")
    assert keyboard.process.wait(PATIENCE) == 0


def test_a_marked_paste_waits_for_enter(keyboard):
    keyboard.type(f"\x1b[200~{PASTE}\r\x1b[201~")
    keyboard.wait_for("end")
    os.write(keyboard._keys, b"Why?\r")
    assert keyboard.turn() == [PASTED[0] + "\nWhy?", False]


def test_ctrl_c_drops_a_line_and_leaves_only_from_an_empty_one(keyboard):
    keyboard.type("half")
    keyboard.wait_for("half")
    keyboard.interrupt()
    keyboard.type("whole\r")
    assert keyboard.turn() == ["whole", False]
    keyboard.wait_for("> ")
    keyboard.interrupt()
    assert keyboard.process.wait(PATIENCE) == -signal.SIGINT
    assert keyboard.echoes()
