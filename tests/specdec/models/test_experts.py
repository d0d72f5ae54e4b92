"""Routed experts against transformers, in each way of routing and of naming tensors."""

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE

import hal
from specdec import SpecdecError
from specdec.models.checkpoint.tensors import Stored
from specdec.models.context import BuildContext
from specdec.models.layers.experts import Experts, Mixture
from specdec.models.layers.residual import Residual
from specdec.models.weights import Weights
from tests.support import eagle
from tests.support.engine import greedy
from tests.support.hybrids import assert_exact, make_hybrid
from tests.support.models import oracle, random_prompts


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    """Layer 1 is dense."""
    return make_hybrid(tmp_path_factory.mktemp("split"), "qwen3_moe", num_hidden_layers=3, mlp_only_layers=[1])


@pytest.mark.parametrize("sanitize", [True, False])
def test_logits_equal_transformers(make_llm, split, sanitize):
    drafter, graphs = eagle.drafting(split, 2, method="draft_model"), {"capture_sizes": [3, 12]}
    llm = make_llm(split, sanitize=sanitize, speculative_config=drafter, graph_config=graphs)
    outputs = llm.generate(random_prompts([9, 1, 30]), [greedy(count, logprobs=5) for count in (10, 4, 7)])
    assert_exact(oracle(split), outputs)
    assert llm.stats()["eager_decode_steps"] == 0


def test_stacked_tensors_and_the_published_config(make_llm, tmp_path):
    folder = make_hybrid(tmp_path / "split", "qwen3_moe", norm_topk_prob=False, decoder_sparse_step=2)
    model, stacked = oracle(folder), tmp_path / "stacked"
    model.save_pretrained(stacked, save_original_format=False)
    assert "model.layers.1.mlp.experts.3.up_proj.weight" in load_file(folder / "model.safetensors")
    assert "model.layers.1.mlp.experts.gate_up_proj" in load_file(stacked / "model.safetensors")
    eagle.edit_config(stacked, num_local_experts=None, num_experts=4)
    assert_exact(model, make_llm(stacked).generate(random_prompts([9]), greedy(3, logprobs=5)))


@torch.no_grad()
def test_grouped_sigmoid_routing_with_shared_experts_equals_transformers(backend_name):
    config = transformers.DeepseekV3Config(
        hidden_size=32,
        moe_intermediate_size=24,
        n_routed_experts=12,
        n_shared_experts=2,
        num_experts_per_tok=3,
        n_group=4,
        topk_group=2,
        routed_scaling_factor=2.5,
    )
    torch.manual_seed(0)
    reference = DeepseekV3MoE(config)
    tensors = {f"mlp.{name}": tensor.normal_(std=0.2) for name, tensor in reference.state_dict().items()}
    stored = {name: Stored(tuple(tensor.shape), "F32", tensor.clone) for name, tensor in tensors.items()}
    backend = hal.load_backend(backend_name)
    weights = Weights("test", stored, BuildContext(backend.ops, backend.device, torch.float32, 0, lambda _: None), 0)
    routing = {"renormalise": True, "sigmoid": True, "groups": 4, "kept_groups": 2, "scale": 2.5}
    mixture = Mixture(experts=12, inner=24, count=3, shared_inner=48, **routing)
    mlp = Experts(weights, "mlp", 32, mixture, hal.Norm(torch.ones(32, device=backend.device), 1e-6))
    weights.finish()

    x = torch.randn(40, 32)
    expected = x + reference(torch.rms_norm(x, [32], eps=1e-6)[None])[0]
    stream = Residual(backend.ops, x.to(backend.device))
    stream.add(mlp)
    torch.testing.assert_close(stream.read().cpu(), expected, atol=1e-4, rtol=1e-4)
    assert mlp.reads.weights == 4 * 32 * (12 + 3 * 3 * 24 + 3 * 48)


def test_a_missing_expert_is_named(make_llm, tmp_path):
    name = "model.layers.1.mlp.experts.2.down_proj.weight"
    with pytest.raises(SpecdecError, match=f"missing the tensor {name}"):
        make_llm(eagle.edit_tensors(make_hybrid(tmp_path, "qwen3_moe"), {name: None}))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"count": 9}, "num_experts_per_tok must be an integer from 1 to 8, not 9"),
        ({"count": 3, "groups": 4}, "num_experts_per_tok must be an integer from 1 to 2, not 3"),
        ({"groups": 3}, "8 experts make no 3 equal groups"),
        ({"groups": 2, "kept_groups": 3}, "topk_group must be"),
        ({"experts": 0}, "number of experts must be"),
    ],
)
def test_impossible_routing_is_refused(changes, complaint):
    with pytest.raises(SpecdecError, match=complaint):
        Mixture(**{"experts": 8, "inner": 4, "count": 2} | changes)
