"""Loading a tokenizer from each form of its files, and encoding with it."""

import json
import random

import pytest
import sentencepiece
import tokenizers

from specdec import SpecdecError
from specdec.frontend.text import TextStream
from specdec.models.checkpoint import tokenizer as module
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.checkpoint.tokenizer import Tokenizer
from tests.support import text as support


def find(folder, model_type="llama", **tokenizer_config):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    if tokenizer_config:
        (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return Tokenizer.find(Checkpoint(str(folder)))


def decoded(tokenizer, tokens):
    stream = TextStream(tokenizer, (), ())
    for token in tokens:
        stream.push(token)
    stream.finish()
    return stream.text


@pytest.mark.parametrize("model_type", ["llama", "mistral", "jamba"])
@pytest.mark.parametrize("config", [{"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}, {}], ids=len)
def test_a_checkpoint_with_only_tokenizer_model(tmp_path, model_type, config):
    (tmp_path / "tokenizer.model").write_bytes(proto := support.sentencepiece_model())
    tokenizer, text = find(tmp_path, model_type, **config), "the cat\n  dog 🤖 né"
    reference = sentencepiece.SentencePieceProcessor(model_proto=proto)
    assert tokenizer.encode(text, False) == reference.encode(text)
    assert tokenizer.encode(text)[0] == reference.bos_id() or not config
    assert decoded(tokenizer, tokenizer.encode(text)) == text


def test_a_damaged_tokenizer_model_is_named(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(support.sentencepiece_model()[:100])
    with pytest.raises(SpecdecError, match=r"cannot be loaded: .*tokenizer\.model") as caught:
        find(tmp_path, tokenizer_class="LlamaTokenizer")
    assert "tiktoken" not in str(caught.value)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "deepseek_v3", "qwen3"])
@pytest.mark.parametrize("name", ["LlamaTokenizerFast", "LlamaTokenizer", "GemmaTokenizer"])
def test_a_byte_level_tokenizer_under_a_word_mark_class_keeps_white_space(tmp_path, model_type, name):
    own = support.build("byte-level")
    own.save_pretrained(tmp_path)
    tokenizer = find(tmp_path, model_type, tokenizer_class=name, bos_token="<s>", eos_token="</s>")
    assert tokenizer.encode("a b\nc") == own.encode("a b\nc")
    assert decoded(tokenizer, tokenizer.encode("a b\nc")) == "a b\nc"
    assert (tokenizer.eos_token_id, tokenizer.inner.chat_template) == (2, support.TEMPLATE)


@pytest.mark.parametrize("sort", support.SORTS)
def test_no_bos_is_added_to_a_text_that_starts_with_one(sort):
    tokenizer = support.tokenizer(sort)
    assert [tokenizer.encode(text).count(1) for text in ("cat", "<s>cat", "<s>", "<s><s>cat", "cat<s>")] == [
        1,
        1,
        1,
        2,
        2,
    ]
    assert tokenizer.encode("<s><s>cat", False).count(1) == 2


@pytest.mark.parametrize("sort", ["llama", "byte-level"])
@pytest.mark.parametrize("unit", ["cat dog ", "你好", "🤖", "x", " ", "<halt>"])
def test_refusing_a_long_text_reads_no_more_for_a_longer_one(sort, unit, monkeypatch):
    tokenizer, read = support.tokenizer(sort), []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, special: read.append(len(text)) or encode(text, special))
    assert tokenizer.surely_exceeds(unit * (8_000_000 // len(unit)), 8192)
    assert sum(read) < 80_000


@pytest.mark.parametrize("sort", ["llama", "byte-level"])
def test_a_text_that_fits_is_not_refused_wherever_the_chunks_cut_it(sort, monkeypatch):
    monkeypatch.setattr(module, "_CHUNK_CHARACTERS", 700)
    inner, rng = support.build(sort), random.Random(0)
    inner.add_tokens(["=" * 300, tokenizers.AddedToken("<gap>", rstrip=True)])
    tokenizer, units = Tokenizer(inner), ["=" * 300, "<gap>" + " " * 3000, " cat", "🙂", "<halt>", "\n"]
    for _ in range(15):
        text = "".join(rng.choices(units, [rng.random() ** 3 for _ in units], k=30))
        assert not tokenizer.surely_exceeds(text, len(tokenizer.encode(text, False)))
