"""Once an engine has warmed up, no request waits for a kernel to be compiled."""

import pytest
import torch

from specdec import SamplingParams
from tests.support.deepseek import make_deepseek
from tests.support.models import make_model, random_prompts

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]

SIZES = {"hidden_size": 256, "intermediate_size": 512, "max_position_embeddings": 8192, "initializer_range": 0.03}
LATENT = {"q_lora_rank": 64, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
MODELS = {
    "llama": lambda folder: make_model(folder, **SIZES, head_dim=128),
    "deepseek": lambda folder: make_deepseek(folder, **SIZES, **LATENT, head_dim=64, moe_intermediate_size=64),
}
MIXES = [[1], [16], [77], [1024], [2501], [6000], [1100, 3, 208, 4097], [5 + 7 * at for at in range(40)] + [1500]]


@pytest.fixture
def launched(monkeypatch):
    """The name and hash of each compiled kernel that is launched, even if an earlier test compiled it."""
    from triton.runtime.jit import JITFunction

    found, run = set(), JITFunction.run

    def watched(kernel, *args, **options):
        built = run(kernel, *args, **options)
        found.add((built.name, built.hash))
        return built

    monkeypatch.setattr(JITFunction, "run", watched)
    return found


@pytest.mark.parametrize(
    ("family", "drafter"),
    [("llama", None), ("llama", {"method": "ngram", "num_speculative_tokens": 3}), ("deepseek", None)],
    ids=["llama", "llama-ngram", "deepseek"],
)
def test_new_lengths_and_mixes_need_no_new_kernel(make_llm, tmp_path, launched, family, drafter):
    options = {"max_num_seqs": 48, "max_num_batched_tokens": 4096, "num_blocks": 2048, "speculative_config": drafter}
    llm = make_llm(MODELS[family](tmp_path), backend="cuda", dtype="bfloat16", warm_up=True, **options)
    warmed = set(launched)
    assert "_divide" in dict(warmed)
    for seed, lengths in enumerate(MIXES):
        params = [SamplingParams(seed=at, temperature=at % 2, max_tokens=3 + at % 7) for at in range(len(lengths))]
        llm.generate(random_prompts(lengths, seed), params)
        assert launched == warmed, lengths
