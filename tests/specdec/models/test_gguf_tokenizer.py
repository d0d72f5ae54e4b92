"""A tokenizer that is rebuilt from a GGUF file's metadata gives the original's token ids."""

import json

import pytest
import sentencepiece
import tokenizers
import transformers
from gguf import TokenType
from tokenizers import pre_tokenizers
from transformers.convert_slow_tokenizer import TikTokenConverter

from specdec.models.checkpoint.files import Checkpoint
from specdec.models.checkpoint.tokenizer import Tokenizer
from tests.support import text
from tests.support.gguf_files import Model, byte_level_metadata

TEXTS = [
    *text.CORPUS,
    "In  1984,   12345 cats\n\n\n  DON'T end;\r\n\tit's 3.14 ",
    "ne\u0301 ½ ٣٣ (cat)/dog\n",
    "<s>the<|im_end|>\n<think> cat</s>",
]
SPECIALS = ["<s>", "</s>", "<|im_end|>"]
ENDS = {"tokenizer.ggml.bos_token_id": 0, "tokenizer.ggml.eos_token_id": 1}


@pytest.fixture(scope="module")
def rebuild(tmp_path_factory):
    model, path = Model(), tmp_path_factory.mktemp("gguf") / "m.gguf"
    return lambda metadata: Checkpoint(str(model.write(path, metadata=metadata)))


def trained(pre):
    """Its merges cross the edges of words, so a text that is split in another way gets other tokens."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([*TEXTS, " DON", "  ", "   ", "198", "45"] * 2, trainer)
    backend.add_tokens(["<think>"])
    if pre == "qwen2":
        qwen = transformers.Qwen2Tokenizer().backend_tokenizer
        backend.normalizer, backend.pre_tokenizer = qwen.normalizer, qwen.pre_tokenizer
    elif pre == "smollm":
        words = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), words])
    else:
        words = pre_tokenizers.Split(tokenizers.Regex(TikTokenConverter().pattern), "isolated")
        backend.pre_tokenizer, backend.model.ignore_merges = pre_tokenizers.Sequence([words, to_bytes]), True
    return backend


@pytest.mark.parametrize("pre", ["smollm", "qwen2", "llama-bpe"])
def test_byte_level_vocabularies(rebuild, pre):
    original = trained(pre)
    tokenizer = Tokenizer.find(checkpoint := rebuild(byte_level_metadata(original, pre) | ENDS))
    for each in TEXTS:
        assert tokenizer.encode(each, False) == original.encode(each).ids
    assert tokenizer.encode("") == [0] * (pre == "llama-bpe")
    assert tokenizer.encode("<s>") == [0]
    assert checkpoint.eos_token_ids == {1, 2}
    assert tokenizer.backend.decode(tokenizer.encode(TEXTS[-1])) == "the\n<think> cat"


def test_llama_3_takes_a_whole_word_that_no_merge_makes(rebuild):
    metadata = {"tokenizer.ggml.tokens": ["a", "b", "ab"]}
    tokenizers = (Tokenizer.find(rebuild(metadata | {"tokenizer.ggml.pre": pre})) for pre in ("llama-bpe", "qwen2"))
    assert [each.encode("ab") for each in tokenizers] == [[2], [0, 1]]


def test_a_sentencepiece_vocabulary(rebuild):
    original = sentencepiece.SentencePieceProcessor(model_proto=text.sentencepiece_model())
    ids = range(original.vocab_size())
    kinds = {0: TokenType.UNKNOWN, 1: TokenType.CONTROL, 2: TokenType.CONTROL}
    kinds |= {at: TokenType.BYTE for at in ids if original.is_byte(at)}
    metadata = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [original.id_to_piece(at) for at in ids],
        "tokenizer.ggml.scores": [original.get_score(at) for at in ids],
        "tokenizer.ggml.token_type": [int(kinds.get(at, TokenType.NORMAL)) for at in ids],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
    }
    tokenizer = Tokenizer.find(rebuild(metadata))
    for each in TEXTS[:-1]:
        assert tokenizer.encode(each) == original.encode(each, add_bos=True)
        assert tokenizer.backend.decode(tokenizer.encode(each)) == each
    # Llama 2's template writes no space after a special token, and Mistral's writes one. Both mean one word mark.
    assert tokenizer.encode("<s>cat</s> dog") == [1, *original.encode("cat"), 2, *original.encode("dog")]
    flags = {"add_bos_token": False, "add_eos_token": True, "add_space_prefix": False}
    tokenizer = Tokenizer.find(rebuild(metadata | {f"tokenizer.ggml.{key}": on for key, on in flags.items()}))
    assert tokenizer.encode("c") == [original.piece_to_id("c"), 2]


def test_padding_is_no_token_and_a_file_may_have_no_vocabulary(rebuild):
    metadata = {"tokenizer.ggml.tokens": ["a", "[PAD1]"], "tokenizer.ggml.token_type": [1, int(TokenType.UNUSED)]}
    assert Tokenizer.find(rebuild(metadata)).tokens_by_id() == {0: "a"}
    assert Tokenizer.find(rebuild({"tokenizer.ggml.model": "none", "tokenizer.ggml.tokens": None})) is None


def test_a_file_that_does_not_say_how_to_split_text_gets_a_warning(rebuild, caplog):
    assert Tokenizer.find(rebuild({"tokenizer.ggml.pre": None})).encode("a b") == list(b"a b")
    assert "has no tokenizer.ggml.pre" in caplog.text


@pytest.mark.hub
def test_smollm(rebuild):
    original = Tokenizer.find(Checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct"))
    whole = tokenizers.Tokenizer.from_file(f"{original.inner.name_or_path}/tokenizer.json")
    tokenizer = Tokenizer.find(rebuild(byte_level_metadata(whole, "smollm")))
    assert tokenizer.tokens_by_id() == original.tokens_by_id()
    for each in [*TEXTS, json.dumps(TEXTS, indent=4)]:
        assert tokenizer.encode(each) == whole.encode(each).ids
