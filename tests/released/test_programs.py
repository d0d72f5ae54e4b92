"""A program or a plugin written against a release keeps working, and a seed keeps its tokens."""

import pytest

from specdec import LLM
from specdec.conformance import suite
from tests.released import release, surface
from tests.support.models import token_ids

NGRAM, MTP = ({"method": method, "num_speculative_tokens": 3} for method in ("ngram", "mtp"))
# For each model, a drafter and the plugin's ops that only it reaches.
RUNS = {
    "llama": (NGRAM, "pack new_cache linear rms_norm rope_cache attention sample lookup"),
    "jamba": (NGRAM, "pack_experts conv selective_scan route experts"),
    "qwen3_5": (MTP, "conv gated_delta"),
    "deepseek": (MTP, "new_latent_cache latent_cache latent_attention"),
    "qwen2_5_vl": (None, "attention"),
}


def assert_kept(folder, name, lines):
    promised = (folder / "surface" / f"{name}.txt").read_text().splitlines()
    assert promised
    assert sorted(set(promised) - set(lines)) == []


def test_exports_flags_and_config_keys(folder):
    assert_kept(folder, "exports", surface.exports())
    assert_kept(folder, "flags", surface.flags())
    assert_kept(folder, "config-keys", surface.config_keys())


def test_routes_metrics_and_counters(folder, monkeypatch):
    from tests.support.server import serving

    monkeypatch.chdir(folder)
    with LLM.from_config("config.yaml") as llm, serving(llm) as server:
        assert_kept(folder, "server", surface.server(server))
        assert_kept(folder, "counters", surface.counters(llm))


@pytest.mark.parametrize("model", release.MODELS)
def test_a_seed_keeps_its_tokens(folder, model):
    with LLM(folder / "models" / model, backend="cpu", **release.ENGINE) as llm:
        assert token_ids(release.generate(llm, folder, model)) == release.stored_tokens(folder)[model]


@pytest.mark.parametrize("model", release.MODELS)
def test_the_plugin_runs_every_model_on_its_own_ops(folder, plugin, model):
    drafter, ops = RUNS[model]
    with LLM(folder / "models" / model, backend="frozen", speculative_config=drafter, **release.ENGINE) as llm:
        assert token_ids(release.generate(llm, folder, model)) == release.stored_tokens(folder)[model]
        assert llm.stats()["graph_replays"]
    assert set(ops.split()) <= set(plugin.calls)


@pytest.mark.slow
def test_the_plugin_passes_the_kit(plugin):
    statuses = {result.name: result.status.value for result in suite.run("frozen", {}, "!real-").results}
    assert [name for name, status in statuses.items() if status not in ("passed", "unsupported")] == []
    assert statuses["ops/attention/window/float32"] == "passed"
