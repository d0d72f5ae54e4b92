"""The references of sinks, soft caps, activations and biased experts against the layers that they are for."""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from transformers.models.gemma2 import modeling_gemma2 as gemma2
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss
from transformers.models.nemotron_h import modeling_nemotron_h as nemotron_h

import hal

OPS = hal.Ops()
HEADS, KV_HEADS, SIZE, LENGTH, WIDTH = 6, 2, 8, 12, 5
HIDDEN, INNER, EXPERTS = 10, 6, 5


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def randomised(module):
    for parameter in module.double().parameters():
        parameter.normal_()
    return module


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("feature", ["sinks", "softcap"])
def test_attention_is_gpt_oss_with_sinks_and_gemma_2_with_a_soft_cap(feature, window):
    queries, keys, values = 3 * randn(WIDTH, HEADS, SIZE), randn(LENGTH, KV_HEADS, SIZE), randn(LENGTH, KV_HEADS, SIZE)
    behind = torch.arange(LENGTH - WIDTH, LENGTH)[:, None] - torch.arange(LENGTH)
    mask = torch.where((behind >= 0) & (behind < (window or LENGTH)), 0, -torch.inf)
    module = SimpleNamespace(num_key_value_groups=HEADS // KV_HEADS, training=False, sinks=3 + randn(HEADS))
    family, keywords = (gpt_oss, {"sinks": module.sinks}) if feature == "sinks" else (gemma2, {"softcap": 2.5})
    by_head = (each.transpose(0, 1)[None] for each in (queries, keys, values))
    expected, _ = family.eager_attention_forward(module, *by_head, mask, scaling=0.3, **keywords)

    batch = hal.Batch(WIDTH, torch.tensor([[0]]).int(), torch.tensor([LENGTH]).int(), torch.arange(WIDTH))
    actual = OPS.attention(queries, hal.KVCache(keys[None], values[None]), batch, 0.3, window, **keywords)
    assert_close(actual, expected[0].flatten(1), rtol=0, atol=1e-6)  # Gemma 2's softmax is in float32


def test_a_gelu_gate_is_gemmas_mlp():
    config = SimpleNamespace(hidden_size=HIDDEN, intermediate_size=INNER, hidden_activation="gelu_pytorch_tanh")
    mlp, x = randomised(gemma2.Gemma2MLP(config)), randn(7, HIDDEN)
    weight = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
    gated = OPS.linear(x, hal.Linear(weight, gated=True, activation=hal.Activation("gelu_tanh")))
    assert_close(OPS.linear(gated, hal.Linear(mlp.down_proj.weight)), mlp(x))


def test_a_biased_router_and_clamped_experts_are_gpt_oss():
    config = gpt_oss.GptOssConfig(
        hidden_size=HIDDEN, intermediate_size=INNER, num_local_experts=EXPERTS, num_experts_per_tok=2
    )
    router, experts = randomised(gpt_oss.GptOssTopKRouter(config)), randomised(gpt_oss.GptOssExperts(config))
    x = 2 * randn(20, HIDDEN)  # A quarter of the products pass the limit.
    _, expected_shares, expected_choice = router(x)
    chosen, shares = OPS.route(x, hal.Router(router.weight, 2, renormalise=True, logit_bias=router.bias))
    assert_close((chosen.long(), shares), (expected_choice, expected_shares))

    gates_first = torch.arange(2 * INNER).view(INNER, 2).T.flatten()
    layer = hal.Experts(
        experts.gate_up_proj.mT[:, gates_first],
        experts.down_proj.mT,
        activation=hal.Activation("silu", slope=1.702, limit=7.0, shift=1.0),
        gate_up_bias=experts.gate_up_proj_bias[:, gates_first],
        down_bias=experts.down_proj_bias,
    )
    assert_close(OPS.experts(x, layer, chosen, shares), experts(x, expected_choice, expected_shares))


def test_ungated_experts_are_nemotron_h():
    config = nemotron_h.NemotronHConfig(hidden_size=HIDDEN, moe_intermediate_size=INNER, n_routed_experts=EXPERTS)
    experts, x = randomised(nemotron_h.NemotronHExperts(config)), randn(9, HIDDEN)
    shares, chosen = randn(9, EXPERTS).softmax(1).topk(2)
    layer = hal.Experts(experts.up_proj, experts.down_proj, activation=hal.Activation("relu2"), gated=False)
    assert_close(OPS.experts(x, layer, chosen.int(), shares), experts(x, chosen, shares))
