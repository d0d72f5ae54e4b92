import io

import pytest

from specdec import LLM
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
