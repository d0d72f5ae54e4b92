"""A config's lists of modules, as dummy weights follow them."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specdec import SpecdecError
from specdec.models.checkpoint.formats.patterns import Modules
from tests.support.eagle import edit_config
from tests.support.quantized import FORMATS, read

DOWN = "model.layers.0.mlp.down_proj"


@pytest.mark.parametrize(
    ("entry", "listed"),
    [
        ("mlp", True),
        ("mlp.down", False),
        ("model.language_model.layers.0.mlp.down_proj", True),
        ("model.layers.0*", True),
        ("re:.*mlp.down$", False),
        ("re:.*mlp.down", True),
        ("re:mlp", False),
        (r"re:^model\.layers\.(1|(?:0|2))\..+(up|down)_proj$", True),
        (r"re:model\.layers\.[1-9]\.|lm_head", False),
        pytest.param("re:" + "(.*|.?)" * 2000 + "z", False, id="exponential"),
    ],
)
def test_patterns(entry, listed):
    assert (DOWN in Modules([entry])) == listed


_ATOMS = st.sampled_from([*"ab1.", r"\.", r"\d", "[^a]", "[0-9b]"])
_EXPRESSIONS = st.recursive(
    st.builds(str.__add__, _ATOMS, st.sampled_from(["", *"*+?"])) | st.sampled_from(["^", "$", r"\Z"]),
    lambda inner: st.builds(str.format, st.sampled_from(["{}{}", "{}|{}", "({}){}", "{}(?:{})?"]), inner, inner),
    max_leaves=8,
)


@given(_EXPRESSIONS, st.text("ab1.", max_size=6))
def test_patterns_mean_what_they_do_to_python(expression, name):
    for whole in (expression, f"({expression})$"):
        assert (name in Modules([f"re:{whole}"])) == bool(re.match(whole, name))


@pytest.mark.parametrize("pattern", ["(.*)*x", "(a{9999}){9999}", "a" * 10**6, "a)(", "[z-a]"], ids=lambda x: x[:9])
def test_only_dummy_weights_mind_an_endless_or_broken_pattern(copy_of, pattern):
    config = FORMATS["ct-w8a8"].config | {"ignore": [f"re:{pattern}"]}
    reader = read(edit_config(copy_of("ct-w8a8"), quantization_config=config))
    assert reader.tensors()[f"{DOWN}.weight"].codes
    with pytest.raises(SpecdecError, match="too intricate to follow with dummy weights"):
        reader.dummy_scheme(DOWN)
