import itertools

from hypothesis import given
from hypothesis import strategies as st

from specdec.frontend.text import TextStream


def decode(tokens):
    """A token is a run of bytes."""
    return b"".join(tokens).decode(errors="replace")


def stream(tokens, stops=(), prompt=(b"x",)):
    text, shown, stop = TextStream(decode, prompt, stops), [], None
    for token in tokens:
        if stop := text.push(token):
            break
        shown.append(text.text[: text.settled()])
    text.finish()
    return text.text, shown, stop


@given(st.text("ab é☕🙂", max_size=20), st.lists(st.text("abé🙂", min_size=1, max_size=3), max_size=3), st.data())
def test_streamed_text_is_always_a_prefix_of_the_final_text(whole, stops, data):
    encoded = whole.encode()
    cuts = sorted({0, len(encoded), *data.draw(st.sets(st.integers(0, len(encoded))))})
    text, shown, stop = stream([encoded[a:b] for a, b in itertools.pairwise(cuts)], stops)
    ends = [(whole.find(each) + len(each), whole.find(each)) for each in stops if each in whole]
    assert text == (whole[: min(ends)[1]] if ends else whole)
    assert (stop is not None) == bool(ends)
    assert all(text.startswith(part) for part in shown)


@given(st.lists(st.binary(max_size=2), max_size=30))
def test_bytes_that_are_no_text_decode_as_they_would_at_once(tokens):
    assert stream(tokens)[0] == decode(tokens)


def test_only_a_possible_start_of_a_stop_is_held_back():
    assert stream([b"a", b"b", b"a", b"c"], ["abd"])[1] == ["", "", "ab", "abac"]


def test_a_leading_space_that_depends_on_the_prompt_is_kept():
    text = TextStream(lambda tokens: "".join(tokens).lstrip(), ["Hello"], [])
    text.push(" world")
    assert text.text == " world"
