"""A GGUF file that cannot be run is refused by name, before any weight is read."""

import random
import struct
from contextlib import suppress

import gguf
import numpy as np
import pytest

from specdec import LLM, SpecdecError
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.checkpoint.formats import read_format
from specdec.models.checkpoint.gguf.blocks import Entry
from specdec.models.source import ModelSource
from tests.support import cli
from tests.support import hub as stand_in
from tests.support.gguf_files import Model

HUGE = struct.pack("<Q", 2**62)


@pytest.fixture(scope="module")
def model():
    return Model()


@pytest.fixture
def path(model, tmp_path):
    return model.write(tmp_path / "m.gguf")


@pytest.fixture
def refused(monkeypatch):
    def check(name, words, **options):
        monkeypatch.setattr(Entry, "rows", lambda entry: pytest.fail("A weight was read."))
        with pytest.raises(SpecdecError, match=words):
            LLM(name, backend="cpu", **options)

    return check


def overwrite(path, after, skip, new):
    """Put `new` in the file, `skip` bytes past the first `after`."""
    data = path.read_bytes()
    at = data.index(after) + len(after) + skip
    path.write_bytes(data[:at] + new + data[at + len(new) :])
    return path


@pytest.mark.parametrize("size", [0, 3, 20, 300, 1500, 2500, 20_000, -1])
def test_a_truncated_file(refused, path, size):
    path.write_bytes(path.read_bytes()[:size])
    refused(path, r"m\.gguf is truncated")


@pytest.mark.parametrize(
    ("after", "skip", "new", "words"),
    [
        (b"", 0, b"<htm", "no GGUF file"),
        (b"GGUF", 0, struct.pack("<I", 9), "version 9"),
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 4, HUGE, "tensors; the limit is"),
        (b"GGUF", 12, HUGE, "keys; the limit is"),
        (b"GGUF", 20, HUGE, "header runs past the end"),
        (b"ggml.tokens", 4, struct.pack("<I", 9), "numbers or strings"),
        (b"ggml.tokens", 8, HUGE, "items in arrays; the limit is"),
        (b"ggml.tokens", 16, HUGE, "header runs past the end"),
        (b"token_embd.weight", 0, struct.pack("<I", 2**31), "header runs past the end"),
        (b"token_embd.weight", 4, struct.pack("<Q", 48), "no rows of Q8_0 blocks"),
        (b"token_embd.weight", 12, HUGE, "'token_embd.weight' runs past the end"),
        (b"token_embd.weight", 12, struct.pack("<Q", 129), "overlaps"),
        (b"token_embd.weight", 20, struct.pack("<I", gguf.GGMLQuantizationType.IQ4_NL), "type, IQ4_NL. Supported"),
        (b"token_embd.weight", 20, struct.pack("<I", gguf.GGMLQuantizationType.TQ1_0), "type, TQ1_0"),
        (b"token_embd.weight", 20, struct.pack("<I", 999), "type, number 999"),
        (b"token_embd.weight", 24, b"\xff" * 8, "runs past the end"),
    ],
)
def test_a_damaged_header(refused, path, after, skip, new, words):
    refused(overwrite(path, after, skip, new), words)


def test_random_damage_raises_nothing_else(path):
    whole, chance, opened = path.read_bytes(), random.Random(0), 0
    for _ in range(150):
        at = chance.randrange(whole.index(b"output.weight"))
        path.write_bytes(whole[:at] + chance.randbytes(1) + whole[at + 1 :])
        with suppress(SpecdecError):
            source = ModelSource(Checkpoint(str(path)))
            opened += bool(source.tensors() and source.tokenizer)
    assert 0 < opened < 75


@pytest.mark.parametrize(
    ("keys", "metadata", "words"),
    [
        ({}, {"general.architecture": "gemma3"}, "unsupported GGUF architecture, 'gemma3'"),
        ({"expert_count": 8}, {}, "llama with experts"),
        ({"block_count": None}, {}, "llama.block_count in .* must be an integer"),
        ({"block_count": 2**31 - 1}, {}, "num_hidden_layers must be"),
        ({"block_count": 1}, {}, "does not call for: 'blk.1"),
        ({"attention.head_count_kv": [2, 4]}, {}, "head_count_kv in .* must be an integer"),
        ({"feed_forward_length": 64}, {}, "gate_proj.weight in .* has shape"),
        ({"rope.dimension_count": 8}, {}, "rope.dimension_count in .* must be the size of a head"),
        ({"rope.scaling.type": "longrope"}, {}, "longrope"),
        ({"attention.causal": False}, {}, "only causal attention"),
        ({}, {"tokenizer.ggml.pre": "falcon"}, "tokenizer.ggml.pre is 'falcon'"),
        ({}, {"tokenizer.ggml.model": "rwkv"}, "tokenizer.ggml.model is 'rwkv'"),
        ({}, {"tokenizer.ggml.tokens": [1, 2]}, "tokens in .* must be an array of str"),
        ({}, {"tokenizer.ggml.token_type": [1]}, "1 entries for 128 tokens"),
        ({}, {"tokenizer.ggml.merges": ["a b"]}, "tokenizer of .* cannot be loaded"),
    ],
)
def test_metadata_that_cannot_be_run(refused, model, tmp_path, keys, metadata, words):
    refused(model.write(tmp_path / "m.gguf", keys, metadata), words)


@pytest.mark.parametrize("name", ["token_embd.weight", "blk.1.ffn_up.weight"])
def test_a_missing_tensor(refused, model, tmp_path, monkeypatch, name):
    monkeypatch.delitem(model.tensors, name)
    refused(model.write(tmp_path / "m.gguf"), f"missing the tensor {name}")


def test_misshapen_divisors(refused, model, tmp_path, monkeypatch):
    monkeypatch.setitem(model.tensors, "rope_freqs.weight", (np.ones(3, np.float32), "F32"))
    refused(model.write(tmp_path / "m.gguf"), "rope_freqs.weight in .* must be 8 floats")


def test_files_that_are_missing_or_too_many(refused, model, tmp_path):
    refused(tmp_path / "m.gguf", r"file .*m\.gguf does not exist")
    model.write(tmp_path / "m.gguf", split_max_tensors=11)
    first, second = sorted(tmp_path.iterdir())
    second.rename(tmp_path / "other.gguf")
    refused(first, "lacks the split m-00002-of-00002.gguf")
    refused(tmp_path / "other.gguf", "Splits must be named")
    refused(tmp_path, "holds 2 GGUF models")
    refused(first.rename(tmp_path / "m-00001-of-99999.gguf"), "at most 1024")


def test_a_file_that_shrinks_after_it_is_opened(path):
    tensors = read_format(Checkpoint(str(path))).tensors()
    path.write_bytes(path.read_bytes()[:4000])
    with pytest.raises(SpecdecError, match="changed while it was being read"):
        tensors["lm_head.weight"].read()


def test_names_that_the_hub_lacks(refused, path, tmp_path, monkeypatch):
    with stand_in.serving(tmp_path / "cache", monkeypatch) as hub:
        hub.push("org/m-GGUF", path.parent, "main")
        refused("org/m-GGUF:Q2_K", r"no GGUF files of the type Q2_K.*m\.gguf")
        refused("org/m-GGUF/x.gguf", "lacks the file x.gguf")
        refused("org/m-GGUF", "name a GGUF file as org/m-GGUF:Q4_K_M")
        refused("org/other:Q2_K", "org/other is not a folder, and could not be fetched")


def test_what_needs_another_format(refused, path):
    refused(path, "quantized already, as gguf", quantization="int8")
    run = cli.run("bench", "--model", path, "--backend", "cpu", "--transformers")
    assert run.status and "Leave out --transformers" in run.err
