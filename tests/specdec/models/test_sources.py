"""A checkpoint's files and tokenizer, apart from any model."""

import pytest
import transformers

from specdec.models.checkpoint.tokenizer import Tokenizer


def test_text_is_that_of_transformers_without_special_tokens(tiny):
    inner = transformers.AutoTokenizer.from_pretrained(tiny)
    inner.add_special_tokens({"eos_token": "<end>"})
    inner.add_tokens(["<think>"])
    tokens = [*inner.encode("<think>a , b<end>"), len(inner) + 5]  # a model's vocabulary may be padded
    assert Tokenizer(inner).decode(tokens) == inner.decode(tokens, skip_special_tokens=True) == "<think>a , b"


@pytest.mark.parametrize("method", ["decode", "_decode"])
def test_a_tokenizer_class_with_its_own_decoding_is_obeyed(tiny, method):
    base = transformers.PreTrainedTokenizerFast
    loud = type("Loud", (base,), {method: lambda *given, **named: getattr(base, method)(*given, **named).upper()})
    assert Tokenizer(loud.from_pretrained(tiny)).decode(list(b"rain")) == "RAIN"
