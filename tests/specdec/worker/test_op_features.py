"""A model that needs a made-up op feature, through the engine. `gain` multiplies attention's output."""

import logging
import shutil

import pytest
from safetensors.torch import load_file

import hal
from examples.acme.hal_acme import Acme, AcmeOps
from hal.ops.features import FEATURES
from specdec.models.layers.attention import Attention
from tests.support import eagle, models
from tests.support.engine import greedy

GAIN, PROMPTS = 3, models.random_prompts([5, 9])
NGRAM = {"method": "ngram", "num_speculative_tokens": 2}


class Gaining(Acme):
    class Ops(AcmeOps):
        @hal.supports("gain")
        def attention(self, *arguments, gain=1):
            return super().attention(*arguments) * gain

    def __init__(self):
        self.ops = self.Ops()


@pytest.fixture(scope="module")
def oracle(tiny, tmp_path_factory):
    """The same model in transformers, with the gain folded into its output projections."""
    tensors = load_file(tiny / "model.safetensors")
    folded = {name: tensor * GAIN for name, tensor in tensors.items() if "o_proj" in name}
    return models.oracle(eagle.edit_tensors(shutil.copytree(tiny, tmp_path_factory.mktemp("gain") / "model"), folded))


@pytest.fixture(params=["required", "optional"])
def need(request, monkeypatch):
    reference, build = hal.Ops.attention, Attention.__init__

    def asking(self, weights, *arguments):
        build(self, weights, *arguments)
        features = weights.context.features
        self.fused = features.offers("gain") if request.param == "optional" else not features.require("gain")

    def attend(self, segment, queries):
        call = queries, self.cache, segment.paged[self.group], self._arch.head_size**-0.5
        ops = self._context.ops
        return ops.attention(*call, gain=GAIN) if self.fused else ops.attention(*call) * GAIN

    monkeypatch.setitem(FEATURES, "gain", ("attention",))
    monkeypatch.setattr(hal.Ops, "attention", lambda *arguments, gain=1: reference(*arguments) * gain)
    monkeypatch.setattr(Attention, "__init__", asking)
    monkeypatch.setattr(Attention, "_read", attend)
    return request.param


@pytest.mark.parametrize("create", [Acme, Gaining, lambda: hal.load_backend("cpu")], ids=["old", "new", "cpu"])
def test_the_answer_is_right_whether_or_not_the_backend_knows_it(make_llm, tiny, oracle, need, create, caplog):
    backend = create()
    own = backend.ops
    with caplog.at_level(logging.WARNING):
        llm = make_llm(tiny, backend=backend, speculative_config=NGRAM)
        for output in llm.generate(PROMPTS, greedy(8)):
            models.assert_greedy(oracle, output.prompt_token_ids, output.outputs[0].token_ids)
    assert llm.stats()["eager_decode_steps"] == 0
    assert caplog.text.count("slower reference") == (need == "required" and create is not Gaining)
    assert backend.ops is own


def test_exact_mode_leaves_the_users_backend_as_it_was(make_llm, tiny, tiny_oracle):
    calls = []

    class Exact(AcmeOps):
        def attention(self, *arguments):
            calls.append(self)
            return super().attention(*arguments)

    backend = Acme()
    own = backend.ops
    own.exact = Exact
    (output,) = make_llm(tiny, backend=backend, exact=True).generate(PROMPTS[0], greedy(8))
    models.assert_greedy(tiny_oracle, output.prompt_token_ids, output.outputs[0].token_ids)
    assert len(calls) >= 2 * 8  # each layer in each step, since it is between the graph's pieces
    assert backend.ops is own
