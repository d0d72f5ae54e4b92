import io
import logging
import warnings
from contextlib import redirect_stderr

import pytest

from specdec import LLM
from specdec.cli import terminal
from specdec.engine.core import Engine
from tests.support.cli import Terminal

SAYS_XXX = "--max-tokens", 3, "--logit-bias", {120: 100}


@pytest.fixture
def asked(monkeypatch):
    """The contents of each conversation that reached the model."""
    seen, stream = [], LLM.stream

    def spy(self, prompt, params):
        deltas = stream(self, prompt, params)
        seen.append([message["content"] for message in prompt["messages"]])
        return deltas

    monkeypatch.setattr(LLM, "stream", spy)
    return seen


@pytest.fixture
def interrupted_once(monkeypatch):
    """Ctrl-C comes once the first answer has begun."""
    step, fired = Engine.step, []

    def interrupt(self):
        if not fired and self.stats()["generated_tokens"]:
            fired.append(True)
            raise KeyboardInterrupt
        step(self)

    monkeypatch.setattr(Engine, "step", interrupt)


def test_a_piped_chat_keeps_its_history_until_cleared(on_tiny, asked):
    done = on_tiny("chat", "--system", "s", *SAYS_XXX, stdin="\ufeffa\r\n\nb\n/clear\nc\n/exit\nd\n")
    assert (done.status, done.out) == (0, "xxx\n" * 3)
    assert asked == [["s", "a"], ["s", "a", "xxx", "b"], ["s", "c"]]


def test_a_bad_turn_is_reported_and_not_kept(on_tiny, asked):
    typed = io.TextIOWrapper(io.BytesIO(b"a\n" + b"y" * 200 + b"\n\xff\nb"), "utf-8")
    done = on_tiny("chat", *SAYS_XXX, stdin=typed)
    assert (done.status, done.out) == (2, "xxx\n" * 2)
    assert asked == [["a"], ["a", "xxx", "b"]]
    assert "too long" in done.err
    assert "not valid Unicode" in done.err


def test_ctrl_c_stops_the_answer_and_keeps_the_chat(on_tiny, asked, interrupted_once):
    done = on_tiny("chat", *SAYS_XXX, stdin=Terminal("a\nb\n"))
    assert (done.status, done.out) == (0, "x\nxxx\n")
    assert asked == [["a"], ["a", "x", "b"]]


def test_ctrl_c_ends_a_piped_chat(on_tiny, interrupted_once):
    assert on_tiny("chat", *SAYS_XXX, stdin="a\nb\n")[:2] == (130, "x")


@pytest.mark.parametrize(("flags", "words"), [(("--n", 2), "one answer a turn"), (("--system", "s" * 200), "too long")])
def test_a_mistake_shows_before_weights_load(on_tiny, no_loading, flags, words):
    done = on_tiny("chat", *flags)
    assert done.status == 2
    assert words in done.err


def test_commands_do_not_reach_the_model(on_tiny, asked):
    lines = ["/help", "/claer", "/system be brief", "//help me", "/usr/bin?", "// c", "/quit", "unread"]
    done = on_tiny("chat", *SAYS_XXX, stdin=Terminal("\n".join(lines)))
    assert (done.status, done.out) == (0, "xxx\n" * 3)
    assert asked[-1][::2] == ["/help me", "/usr/bin?", "// c"]
    assert "/clear   forget" in done.err
    assert done.err.count("is not a command") == 2


def test_a_piped_line_is_a_command_only_if_it_holds_nothing_else(on_tiny, asked):
    done = on_tiny("chat", *SAYS_XXX, stdin="/help\n/no_think Hi\n//x y\n//help\n/claer\n")
    assert (done.status, done.out) == (2, "xxx\n" * 3)
    assert asked[-1][::2] == ["/no_think Hi", "//x y", "/help"]


@pytest.mark.parametrize(("most", "words"), [(3, "cut off at --max-tokens"), (99, "context is full")])
def test_an_answer_that_is_cut_off_says_why(on_tiny, most, words):
    assert words in on_tiny("chat", "--max-model-len", 24, "--max-tokens", most, stdin=Terminal("a\n")).err


@pytest.mark.parametrize("command", [("chat",), ("generate", "--prompt", "a")])
def test_a_warning_waits_for_the_end_of_the_answer(on_tiny, monkeypatch, command):
    screen, step, note = io.StringIO(), Engine.step, terminal.note

    def warn(self):
        if self.stats()["generated_tokens"] == 1:
            logging.getLogger("specdec.engine").warning("logged")
            warnings.warn("raised", stacklevel=1)
        step(self)

    def note_on_screen(text):
        with redirect_stderr(screen):
            note(text)

    monkeypatch.setattr(Engine, "step", warn)
    monkeypatch.setattr(terminal, "note", note_on_screen)
    out = on_tiny(*command, *SAYS_XXX, stdin="a\n", stdout=screen).out
    assert "xxx\nWarning: logged\nWarning: " in out
    assert "UserWarning: raised" in out
