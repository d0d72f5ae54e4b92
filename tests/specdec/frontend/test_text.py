"""Text, spellings and stops against the tokenizer's own decoding, on random tokens cut at random places."""

import random
from itertools import takewhile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specdec.engine.plan import TokenScores
from specdec.frontend.logprobs import LogprobSpeller
from specdec.frontend.stops import StopFinder
from specdec.frontend.text import TextStream
from tests.support import text as support

BAD = "\ufffd"
FRAGMENTS = [*" \n\nab.é你好☕🙂🙃", BAD, "  ", " cat", "cat", " dog", "<halt>", "<s>", "<think>"]


@pytest.fixture(params=support.SORTS)
def tokenizer(request):
    return support.tokenizer(request.param)


def decode(tokenizer, tokens):
    return tokenizer.inner.decode(tokens, skip_special_tokens=True)


def sound_tokens(tokenizer, rng):
    return tokenizer.encode("".join(rng.choices(FRAGMENTS, k=rng.randint(1, 24))), False)


def any_tokens(tokenizer, rng):
    """Stray bytes and ids past the tokenizer's among sound text."""
    return [rng.randrange(support.VOCABULARY) if rng.random() < 0.2 else t for t in sound_tokens(tokenizer, rng)]


def streamed(tokenizer, prompt, tokens, stops=()):
    """The piece after each token and the one at the end, and the stop string."""
    stream, pieces, stop = TextStream(tokenizer, prompt, stops), [], None
    for token in tokens:
        stop = stream.push(token)
        pieces.append(stream.take())
        if stop:
            break
    stream.finish()
    pieces.append(stream.take())
    assert "".join(pieces) == stream.text
    return pieces, stop


def spelt(tokenizer, prompt, tokens, others=()):
    scores = [TokenScores([token, *others], [0.0] * (1 + len(others)), 1) for token in tokens]
    return LogprobSpeller(tokenizer, prompt).spell(scores, cut_off=True)


def whole_characters(tokenizer, tokens, text):
    """As much of `text` as its first `tokens` complete."""
    starts = (zip(decode(tokenizer, tokens[:end]), text, strict=False) for end in range(len(tokens) + 1))
    return text[: max(len(list(takewhile(lambda pair: pair[0] == pair[1], start))) for start in starts)]


def test_each_character_is_streamed_with_the_token_that_completes_it(tokenizer):
    rng = random.Random(0)
    for _ in range(150):
        tokens = tokenizer.encode("".join(rng.choices([f for f in FRAGMENTS if f != BAD], k=rng.randint(1, 16))))
        text, cut = decode(tokenizer, tokens), rng.randint(0, len(tokens))
        pieces, _ = streamed(tokenizer, tokens[:cut], tokens[cut:])
        known = whole_characters(tokenizer, tokens[:cut], text)
        for end, piece in enumerate(pieces, cut + 1):
            known += piece
            assert known == whole_characters(tokenizer, tokens[:end], text)
        assert known == text


def test_stray_bytes_decode_as_they_would_at_once(tokenizer):
    rng, compared = random.Random(1), 0
    for _ in range(400):
        tokens = any_tokens(tokenizer, rng)[:16]
        starts = [decode(tokenizer, tokens[:end]) for end in range(len(tokens) + 1)]
        cut, text = rng.randint(0, len(tokens)), starts[-1]
        pieces, _ = streamed(tokenizer, tokens[:cut], tokens[cut:])
        if all(text.startswith(start.rstrip(BAD)) for start in starts):  # else the tokenizer takes text back
            assert "".join(pieces) == text[len(whole_characters(tokenizer, tokens[:cut], text)) :]
            compared += BAD in text
    assert compared > 100


def test_a_character_is_not_taken_back_for_a_stray_byte_after_it():
    tokenizer = support.tokenizer("llama")
    tokens = tokenizer.encode("cat\n🙂", False)[:-2]
    assert streamed(tokenizer, [], tokens)[0] == ["cat", "\n", "", "", BAD * 2]


def test_spellings_bytes_and_offsets_add_up_to_the_text(tokenizer):
    rng, special = random.Random(2), set(range(len(support.SPECIALS)))
    for trial in range(300):
        tokens = any_tokens(tokenizer, rng) if trial % 2 else sound_tokens(tokenizer, rng)
        cut = rng.randint(0, len(tokens) - 1)
        pieces, _ = streamed(tokenizer, tokens[:cut], tokens[cut:])
        entries = [each[t] for t, each in zip(tokens[cut:], spelt(tokenizer, tokens[:cut], tokens[cut:]), strict=True)]
        for at, (token, entry) in enumerate(zip(tokens[cut:], entries, strict=True)):
            assert entry.text_offset == len("".join(pieces[:at]))
            if token in special:
                assert entry.decoded_token == support.SPECIALS[token]
            elif token < len(tokenizer.inner):
                assert entry.decoded_token == "".join(pieces[at : at + 1 if at + 1 < len(entries) else None])
        if not trial % 2:
            whole = zip(tokens, spelt(tokenizer, [], tokens), strict=True)
            data = b"".join(bytes(each[token].token_bytes) for token, each in whole if token not in special)
            assert data == decode(tokenizer, tokens).encode()


def test_an_alternative_is_spelt_as_it_would_have_been_if_chosen(tokenizer):
    rng, ending = random.Random(3), tokenizer.encode("a", False)
    for _ in range(100):
        tokens = any_tokens(tokenizer, rng)
        at, other = rng.randrange(len(tokens)), rng.choice(tokens)
        cut = rng.randint(0, at)
        passed = spelt(tokenizer, tokens[:cut], tokens[cut:] + ending, [other])[at - cut][other]
        chosen = spelt(tokenizer, tokens[:cut], [*tokens[cut:at], other, *ending])[at - cut][other]
        assert (passed.decoded_token, passed.token_bytes) == (chosen.decoded_token, chosen.token_bytes)


def test_the_first_stop_string_ends_the_text_at_the_token_that_completes_it(tokenizer):
    rng, stopped = random.Random(4), 0
    for _ in range(200):
        tokens = tokenizer.encode("".join(rng.choices([f for f in FRAGMENTS if f != BAD], k=rng.randint(1, 16))))
        cut = rng.randint(0, len(tokens))
        free, _ = streamed(tokenizer, tokens[:cut], tokens[cut:])
        text = "".join(free)
        stops = ["".join(rng.choices(" \nacté你🙂", k=rng.randint(1, 2))) for _ in range(3)]
        pieces, stop = streamed(tokenizer, tokens[:cut], tokens[cut:], stops)
        found = [(text.find(each) + len(each), text.find(each), each) for each in stops if each in text]
        end, start, first = min(found, default=(None, None, None))
        assert ("".join(pieces), stop) == (text[:start], first)
        if stop:
            assert len("".join(free[: len(pieces) - 2])) < end <= len("".join(free[: len(pieces) - 1]))
            stopped += 1
    assert stopped > 50


@pytest.mark.parametrize(
    ("stops", "text", "stop"),
    [
        (["<halt>"], "a b\n", "<halt>"),
        (["\n<halt>"], "a b", "\n<halt>"),
        (["b\n<halt>c"], "a ", "b\n<halt>c"),
        (["<halt>x", "l", ">"], "a b\nc d", None),  # part of a special token's spelling is not in the text
        (["\nc"], "a b", "\nc"),
    ],
)
def test_a_stop_string_may_have_a_special_token_in_it(stops, text, stop):
    for sort in ("llama", "byte-level"):
        tokenizer = support.tokenizer(sort)
        pieces, found = streamed(tokenizer, [], tokenizer.encode("a b\n<halt>c d", False), stops)
        assert ("".join(pieces), found) == (text, stop)


@given(st.lists(st.text("ab", max_size=3), max_size=12), st.lists(st.text("ab", min_size=1, max_size=6), max_size=3))
def test_only_the_start_of_a_stop_is_held_back(pieces, stops):
    finder, text, shown = StopFinder(stops), "", ""
    for piece in pieces:
        text += piece
        shown += finder.push(piece, may_stop=False)[0]
        starts = [at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops)]
        assert shown == text[: min(starts, default=None)]


def test_a_stop_that_was_complete_before_min_tokens_does_not_count():
    finder = StopFinder(["ab"])
    assert [finder.push("ab", False), finder.push("a", True), finder.push("b", True)] == [
        ("", None),
        ("ab", None),
        ("", "ab"),
    ]


def test_the_search_for_stops_does_not_grow_with_their_length(monkeypatch):
    finder, looks = StopFinder([f"a{chr(98 + at) * 1023}" for at in range(16)] + ["a" * 1023 + "b"]), []
    look = finder._starts_a_stop
    monkeypatch.setattr(finder, "_starts_a_stop", lambda text: looks.append(text) or look(text))
    assert "".join(finder.push("a", True)[0] for _ in range(3000)) == "a" * (3000 - 1023)
    assert len(looks) <= 2 * 3000
