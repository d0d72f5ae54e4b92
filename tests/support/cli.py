"""Running the command line in this process."""

import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

from specdec.cli import main


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Run(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def records(self):
        return [json.loads(line) for line in self.out.splitlines()]


def run(*arguments, stdin="", stdout=None):
    out, err = stdout or io.StringIO(), io.StringIO()
    source = io.StringIO(stdin) if isinstance(stdin, str) else stdin
    with redirect_stdout(out), redirect_stderr(err), mock.patch.object(sys, "stdin", source):
        status = main([json.dumps(each) if isinstance(each, dict) else str(each) for each in arguments])
    return Run(status, out.getvalue() if isinstance(out, io.StringIO) else "", err.getvalue())
