"""Hybrid checkpoints' forms and bad configs, and what their layers cost."""

from dataclasses import replace

import pytest
import torch
import transformers
from torch.multiprocessing.reductions import StorageWeakRef

import hal
from hal.ops.reference import KERNELS, intercept
from specdec import SpecdecError
from specdec.models.context import BuildContext
from specdec.models.families import read_family
from specdec.models.layers.gated_delta import DeltaShape, GatedDelta
from specdec.models.layers.mamba import Mamba, MambaShape
from specdec.models.weights import Weights
from specdec.state.batch import Segment
from tests.support import eagle
from tests.support.engine import greedy
from tests.support.hybrids import CONFIGS, assert_exact, make_hybrid
from tests.support.models import BASE, oracle, random_prompts

VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
QWEN35_9B = DeltaShape(heads=32, key_heads=16, key_size=128, value_size=128, taps=4)
JAMBA_3B = MambaShape(channels=5120, state_size=16, rank=160, taps=4, conv_bias=True, bias=False)


def dummy_weights(device="cpu", on_take=lambda _: None):
    return Weights("dummy", None, BuildContext(hal.Ops(), torch.device(device), torch.bfloat16, 8, on_take), 0.02)


def family_of(kind, **config):
    return read_family(kind, {"model_type": kind} | BASE | CONFIGS[kind] | config)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("jamba", {"mamba_conv_bias": False, "mamba_proj_bias": True, "mamba_d_conv": 2, "num_experts": 1}),
        ("qwen3_5_text", {"attention_bias": True, "linear_conv_kernel_dim": 3, "linear_num_key_heads": 4}),
    ],
)
def test_optional_traits_with_a_tied_head(make_llm, tmp_path, family, config):
    folder = make_hybrid(tmp_path, family, tie_word_embeddings=True, **config)
    assert_exact(oracle(folder), make_llm(folder).generate(random_prompts([9]), greedy(3, logprobs=5)))


def test_the_text_trunk_of_a_multimodal_checkpoint(make_llm, tmp_path):
    torch.manual_seed(0)
    marks = {f"{name}_token_id": 124 + at for at, name in enumerate(["image", "video", "vision_start", "vision_end"])}
    config = transformers.Qwen3_5Config(text_config=BASE | CONFIGS["qwen3_5_text"], vision_config=VISION, **marks)
    model = transformers.Qwen3_5ForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path)
    eagle.edit_tensors(tmp_path, {"mtp.norm.weight": torch.zeros(32)})
    assert_exact(model, make_llm(tmp_path).generate(random_prompts([9], vocabulary=124), greedy(3, logprobs=5)))


@pytest.mark.parametrize("family", CONFIGS)
def test_dummy_weights_give_finite_logprobs(make_llm, tmp_path, family):
    transformers.AutoConfig.for_model(family, **BASE | CONFIGS[family]).save_pretrained(tmp_path)
    llm = make_llm(tmp_path, sanitize=False, load_format="dummy", dtype="bfloat16")
    (output,) = llm.generate(random_prompts([100]), greedy(3, logprobs=2))
    assert all(-20 < entry.logprob < 0 for entries in output.outputs[0].logprobs for entry in entries.values())


@pytest.mark.parametrize(
    ("family", "config", "complaint"),
    [
        ("jamba", {"mamba_d_conv": 1}, "mamba_d_conv must be"),
        ("jamba", {"mamba_d_state": 0}, "mamba_d_state must be"),
        ("jamba", {"num_experts_per_tok": 4}, "num_experts_per_tok must be"),
        ("qwen3_5_text", {"linear_num_key_heads": 3}, "3 must divide linear_num_value_heads 4"),
        ("qwen3_5_text", {"layer_types": ["sliding_attention"] * 3}, "sliding_attention"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step must be"),
    ],
)
def test_a_bad_config_is_refused(family, config, complaint):
    with pytest.raises(SpecdecError, match=complaint):
        family_of(family, **config)


@pytest.mark.parametrize("kind", CONFIGS)
def test_the_floor_counts_each_matrix_that_a_token_reads(kind):
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **BASE | CONFIGS[kind])
    )
    expected = 0
    for name, tensor in model.named_parameters():
        if ".experts." in name:
            expected += tensor[: model.config.num_experts_per_tok].numel()
        elif tensor.ndim == 2 and not name.endswith(("embed_tokens.weight", "A_log")):
            expected += tensor.numel()
    assert family_of(kind).build(dummy_weights("meta")).reads().weights == 2 * expected


@pytest.mark.parametrize(("mixer", "sizes", "share"), [(GatedDelta, QWEN35_9B, 0.096), (Mamba, JAMBA_3B, 0.434)])
def test_what_four_drafts_add_to_a_requests_state_memory(mixer, sizes, share):
    """The tensors that a verify pass keeps alive until the commit. The hidden size plays no part in either."""
    weights, made = dummy_weights(), []
    layer = mixer(weights, "layer", replace(family_of("jamba").arch, hidden=8), sizes)
    layer.allocate_states(1)

    def watched(op, *args, **options):
        storage = (result := op(*args, **options)).untyped_storage()
        made.append((StorageWeakRef(storage), storage.nbytes()))
        return result

    def held():
        return sum(size for storage, size in made if not storage.expired())

    x, slots = torch.ones(5, 8, dtype=torch.bfloat16), torch.tensor([0])
    batch = Segment(slots=slots, owners=slots, index=None, paged=None, state_slots=slots, kept=None)
    with intercept(weights.context.ops, KERNELS, watched):
        layer(x, None, batch, x)
    assert held() / sum(state.nbytes for state in layer.states) == pytest.approx(share, abs=0.001)
    batch.keep(torch.tensor([2]))
    assert held() == 0
