"""A `tiktoken.model` whose class is in the checkpoint's code."""

import base64
import json

import pytest

from specdec import SpecdecError
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.checkpoint.tokenizer import Tokenizer

# Some would span two pieces, and so are never made.
MERGED = ["bc", "ab", "abc", "12", "34", "123", "oW", "'s", "t's", " a", "中", "中a", "  ", ".\n"]
RANKS = [*(bytes([byte]) for byte in range(256)), "中".encode()[:2], *(text.encode() for text in MERGED)]
FIRST = len(RANKS)
SETTINGS = {
    "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
    "tokenizer_class": "TikTokenTokenizer",
    "added_tokens_decoder": {
        str(FIRST): {"content": "[BOS]", "special": True},
        str(FIRST + 1): {"content": "[EOS]", "special": True},
        str(FIRST + 11): {"content": "<|tool_call_begin|>", "special": False},
        str(FIRST + 255): {"content": "[PAD]", "special": True},
    },
    "bos_token": "[BOS]",
    "eos_token": "[EOS]",
    "pad_token": "[PAD]",
    "chat_template": "{{ messages[0].content }}{{ eos_token }}",
}


def lines(tokens):
    return b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))


def load(folder, ranks=None, **settings):
    (folder / "config.json").write_text('{"model_type": "kimi_k2"}')
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('The code in a checkpoint was run.')")
    (folder / "tokenizer_config.json").write_text(json.dumps(SETTINGS | settings))
    (folder / "tiktoken.model").write_bytes(lines(RANKS) if ranks is None else ranks)
    return Tokenizer.find(Checkpoint(str(folder)))


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load(tmp_path_factory.mktemp("kimi"))


@pytest.mark.parametrize(
    "text", ["abc|d", "x|ab|d", "123|4", "t|w|o|W|a|y", "i|t's", "中|a", "x|  | a", "x|.\n|y", "bc|bc"]
)
def test_text_is_cut_and_then_merged_by_rank(tokenizer, text):
    tokens = tokenizer.encode(text.replace("|", ""))
    assert tokens == [RANKS.index(piece.encode()) for piece in text.split("|")]
    assert tokenizer.backend.decode(tokens) == text.replace("|", "")


def test_added_tokens_keep_their_ids_and_no_bos_is_added(tokenizer):
    tokens = tokenizer.encode(f"a<|tool_call_begin|><|reserved_token_{FIRST + 2}|>[PAD][EOS]")
    assert tokens == [ord("a"), FIRST + 11, FIRST + 2, FIRST + 255, tokenizer.eos_token_id]
    assert tokenizer.eos_token_id == FIRST + 1
    assert tokenizer.backend.decode(tokens) == "a<|tool_call_begin|>"


def test_a_template_in_its_own_file_comes_first(tokenizer, tmp_path):
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    messages = [{"role": "user", "content": "Hi"}]
    assert [each.render(messages, {}) for each in (tokenizer, load(tmp_path))] == ["Hi[EOS]", "[BOS]Hi"]


def test_another_class_is_not_taken_for_kimis(tmp_path):
    assert load(tmp_path, auto_map={"AutoTokenizer": ["tokenization_other.TikTokenTokenizer", None]}) is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ranks": lines(RANKS)[:-5]}, "tiktoken.model is damaged"),
        ({"ranks": lines(RANKS[1:])}, "every byte"),
        ({"ranks": lines([*RANKS, b"ab"])}, "distinct tokens"),
        ({"ranks": lines(RANKS[:-1])}, "is not among the 256 after"),
        ({"added_tokens_decoder": {str(FIRST): {"content": "ab"}}}, "spelt as another"),
        ({"eos_token": "</s>"}, "eos_token, '</s>', is not among"),
    ],
)
def test_damaged_files(tmp_path, changes, message):
    with pytest.raises(SpecdecError, match=f"cannot be loaded: .*{message}"):
        load(tmp_path, **changes)
