"""DeepSeek-V3 and GLM-4.5 against transformers, with and without their MTP layers."""

from collections import Counter
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import modeling_layers

import hal
from specdec import SpecdecError
from specdec.config import SpeculativeConfig
from specdec.drafters.registry import select_drafter
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.context import BuildContext
from specdec.models.source import ModelSource
from tests.support import eagle
from tests.support.deepseek import CONFIGS, HEAD, draft_reference, make_deepseek
from tests.support.engine import greedy, mixers_of, step_of
from tests.support.hybrids import assert_exact
from tests.support.models import oracle, random_prompts, token_ids
from tests.support.mtp import drafting, watch_drafts

YARN = {"type": "yarn", "factor": 8, "original_max_position_embeddings": 16, "beta_fast": 32, "beta_slow": 1}
VARIANTS = {
    "deepseek": ("deepseek_v3", {}),
    "no-query-rank": ("deepseek_v3", {"q_lora_rank": None, "attention_bias": True, "first_k_dense_replace": 0}),
    "halves": ("deepseek_v3", {"rope_interleave": False, "attention_bias": True, "norm_topk_prob": False}),
    "yarn": ("deepseek_v3", {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}}),
    "glm": ("glm4_moe", {}),
    "glm-air": ("glm4_moe", {"use_qk_norm": False, "n_group": 1, "topk_group": 1, "n_shared_experts": 1}),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A family's checkpoint, shared by the tests that leave it as it is."""
    return cache(lambda family, own=False: make_deepseek(tmp_path_factory.mktemp(family), family, own))


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_equal_transformers(make_llm, tmp_path, variant):
    family, config = VARIANTS[variant]
    folder = make_deepseek(tmp_path, family, **config)
    llm = make_llm(folder, sanitize=False, max_num_batched_tokens=24, graph_config={"capture_sizes": [4]})
    assert_exact(oracle(folder), llm.generate(random_prompts([9, 40, 1]), greedy(4, logprobs=5)))


def test_the_published_spelling_of_yarn(make_llm, tmp_path):
    scaling = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
    model = oracle(make_deepseek(tmp_path, rope_scaling=dict(scaling)))
    published = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "ep_size": 1}
    absent = dict.fromkeys(("rope_parameters", "rope_interleave", "head_dim", "qk_head_dim", "num_mtp_layers"))
    eagle.edit_config(tmp_path, rope_theta=10000, rope_scaling=scaling, **published, **absent)
    assert_exact(model, make_llm(tmp_path, sanitize=False).generate(random_prompts([30]), greedy(2, logprobs=5)))


@pytest.mark.slow
@pytest.mark.parametrize("family", CONFIGS)
def test_mtp_in_full_graphs_at_every_batch(make_llm, made, family):
    prompts, folder = random_prompts([5, 14, 1, 7, 15, 2, 3, 9, 4]), made(family)
    params = [eagle.hot(4, seed) for seed in range(9)]
    plain = token_ids(make_llm(folder, sanitize=False, graph_config={"mode": "none"}).generate(prompts, params))
    llm = make_llm(folder, max_num_seqs=9, speculative_config=drafting(2), graph_config={"mode": "full"})
    for batch in range(1, 10):
        assert token_ids(llm.generate(prompts[:batch], params[:batch])) == plain[:batch]
    stats = llm.stats()
    assert stats["eager_decode_steps"] == 0
    assert 0 < stats["accepted_per_position"][1] < stats["accepted_tokens"] < stats["drafted_tokens"]


@pytest.mark.parametrize(("family", "own"), [("deepseek_v3", False), ("deepseek_v3", True), ("glm4_moe", True)])
def test_draft_logits_use_the_layers_own_tables_or_else_the_targets(make_llm, made, monkeypatch, family, own):
    seen, folder = watch_drafts(monkeypatch), made(family, own)
    llm = make_llm(folder, speculative_config=drafting(3), max_num_batched_tokens=16, max_num_seqs=3)
    llm.generate(random_prompts([4, 21]), eagle.hot(7))
    assert llm.stats()["accepted_tokens"] > 0
    assert eagle.worst_error(seen, draft_reference(folder)) < 5e-4


@pytest.mark.parametrize("family", CONFIGS)
def test_draft_logits_equal_transformers_mtp_model(make_llm, made, monkeypatch, family):
    if not hasattr(getattr(modeling_layers, "MtpModel", None), "forward_layer"):
        pytest.skip("this version of transformers has no MtpModel.forward_layer")
    target = oracle(made(family))
    target._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2\..*"]  # where it looks for the layer
    head = modeling_layers.MtpModel.from_pretrained(target, device_map={"": "cpu"}).eval()

    @torch.no_grad()
    def reference(history, drafts):
        tokens, hidden = history[1:], target.model(torch.tensor([history[:-1]])).last_hidden_state
        for token in drafts:
            states = head.forward_layer(0, hidden, torch.arange(len(tokens))[None] + 1, None, torch.tensor([tokens]))
            tokens, hidden = [*tokens, token], torch.cat([hidden, states[:, -1:]], 1)
        return target.lm_head(hidden[0, -len(drafts) :])

    seen = watch_drafts(monkeypatch)
    make_llm(made(family), sanitize=False, speculative_config=drafting(2)).generate(random_prompts([3, 9]), greedy(4))
    assert eagle.worst_error(seen, reference) < 5e-4


def test_piecewise_graphs_are_cut_at_latent_attention(make_llm, made, backend_name, monkeypatch):
    backend, folder, calls = hal.load_backend(backend_name), made("deepseek_v3"), []
    kernel = backend.ops.latent_attention
    monkeypatch.setattr(backend.ops, "latent_attention", lambda *args: calls.append(args) or kernel(*args))
    llm = make_llm(folder, backend=backend, max_num_seqs=1, graph_config={"mode": "piecewise"})
    llm.generate(random_prompts([3]), greedy(3))
    calls.clear()
    before = llm.stats()["decode_steps"]
    outputs = llm.generate(random_prompts([14]), greedy(5, logprobs=5))
    assert_exact(oracle(folder), outputs)
    assert sum(batch.width == 1 for *_, batch, _ in calls) == 2 * (llm.stats()["decode_steps"] - before)
    assert llm.stats()["eager_decode_steps"] == 0


def test_the_cache_holds_only_the_latent(make_llm, made):
    folder, (prompt,) = made("deepseek_v3"), random_prompts([7])
    llm = make_llm(folder, speculative_config=drafting(2), num_blocks=1, block_size=16, max_model_len=16)
    llm.generate(prompt, greedy(1))
    step = step_of(llm)
    caches = [mixer.cache for mixer in mixers_of(step.model) + mixers_of(step.drafter)]
    assert [pages.untyped_storage().nbytes() // len(pages) for pages in caches] == [16 * (24 + 8) * 4] * 3

    model, latents = oracle(folder), []
    model.model.layers[1].self_attn.kv_a_layernorm.register_forward_hook(lambda *call: latents.append(call[-1]))
    with torch.no_grad():
        model(torch.tensor([prompt["prompt_token_ids"]]))
    torch.testing.assert_close(caches[1][-1, :7, :24].cpu(), latents[0].view(7, 24), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("variant", ["deepseek", "no-query-rank"])
def test_reads_count_the_matrices_that_a_token_meets(make_llm, tmp_path, variant):
    tensors = load_file(make_deepseek(tmp_path, **VARIANTS[variant][1]) / "model.safetensors")
    unread = ("embed_tokens", "experts.3.", "experts.4.", "experts.5.")  # three of the six are chosen
    sizes = {name: x.nbytes for name, x in tensors.items() if x.ndim == 2 and not any(map(name.count, unread))}
    head = sum(size for name, size in sizes.items() if name.startswith(HEAD))
    step = step_of(make_llm(tmp_path, speculative_config=drafting(1), graph_config={"mode": "none"}))
    assert step.model.reads().weights == sum(sizes.values()) - head
    assert step.drafter.reads(1).weights == head + sizes["lm_head.weight"]
    assert step.model.reads().cache == Counter({None: 2 * (24 + 8) * 4})


def test_the_benchmarks_cut_fits_80_gb():
    source = ModelSource(Checkpoint(str(Path(__file__).parents[3] / "benchmarks/shapes/deepseek-v3-cut")), dummy=True)
    sizes = []
    context = BuildContext(hal.Ops(), torch.device("meta"), torch.bfloat16, 0, sizes.append)
    select_drafter(SpeculativeConfig(method="mtp"), source).build(context, source.build(context))
    assert sum(sizes) == pytest.approx(53.4e9, rel=0.01)


@pytest.mark.parametrize("name", ["eh_proj.weight", "shared_head.norm.weight", "mlp.experts.4.up_proj.weight"])
def test_a_missing_mtp_tensor_is_named_only_when_the_layer_is_wanted(make_llm, tmp_path, name):
    folder = eagle.edit_tensors(make_deepseek(tmp_path), {HEAD + name: None})
    with pytest.raises(SpecdecError, match=f"missing the tensor {HEAD}{name}"):
        make_llm(folder, speculative_config=drafting(2))
    assert not step_of(make_llm(folder, graph_config={"mode": "none"})).drafter.caches.specs


def test_later_mtp_layers_are_left_only_if_the_config_counts_them(make_llm, tmp_path):
    folder = eagle.edit_tensors(make_deepseek(tmp_path), {"model.layers.3.enorm.weight": torch.ones(32)})
    with pytest.raises(SpecdecError, match=r"does not call for: model\.layers\.3\.enorm"):
        make_llm(folder)
    eagle.edit_config(folder, num_nextn_predict_layers=2)
    llm = make_llm(folder, speculative_config={"num_speculative_tokens": 2}, graph_config={"mode": "none"})
    assert len(step_of(llm).drafter.caches.specs) == 1


def test_a_checkpoint_saved_without_its_mtp_layer_is_refused_for_mtp(make_llm, made, tmp_path):
    oracle(made("glm4_moe")).save_pretrained(tmp_path)
    with pytest.raises(SpecdecError, match=f"no MTP head: it lacks the tensors {HEAD}"):
        make_llm(tmp_path, speculative_config=drafting(2))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"scoring_func": "softmax"}, "scoring_func is 'softmax', and only 'sigmoid'"),
        ({"moe_layer_freq": 2}, "moe_layer_freq is 2"),
        ({"kv_lora_rank": 0}, "kv_lora_rank must be"),
        ({"q_lora_rank": -1}, "q_lora_rank must be"),
        ({"head_dim": 12}, "turns 12 channels, but qk_rope_head_dim is 8"),
        ({"v_head_dim": 12}, r"kv_b_proj\.weight .* has shape"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(make_llm, tmp_path, changes, complaint):
    with pytest.raises(SpecdecError, match=complaint):
        make_llm(eagle.edit_config(make_deepseek(tmp_path), **changes))
