import json
import os
import re
import shutil

import pytest

from specdec.cli import completion
from tests.support import models
from tests.support.cli import Terminal, run

NGRAM = "--speculative-config", {"method": "ngram"}


def codes(text):
    """The tiny tokenizer's ids."""
    return list(map(ord, text))


@pytest.mark.parametrize(("flags", "prompt"), [((), "abab"), (("--chat",), "user: abab\nassistant:")])
def test_streamed_text_is_the_models(on_tiny, tiny_oracle, flags, prompt):
    status, out, err = on_tiny("generate", "--prompt", "abab", "--max-tokens", 9, *NGRAM, *flags)
    assert (status, len(out), out[-1]) == (0, 10, "\n")
    models.assert_greedy(tiny_oracle, codes(prompt), codes(out[:-1]))
    assert re.match(r"9 tokens in .* tokens/s, \d\.\d\d tokens per step", err.splitlines()[-1])


def test_the_closing_line_counts_accepted_drafts(on_tiny, tiny):
    itself = {"model": str(tiny), "num_speculative_tokens": 2}
    err = on_tiny("generate", "--prompt", "a", "--max-tokens", 10, "--speculative-config", itself).err
    assert err.endswith("3.00 tokens per step, 6 of 6 drafts accepted\n")


def test_only_a_terminal_has_control_characters_spelt_out(on_tiny):
    flags = "generate", "--prompt", "a", "--max-tokens", 2, "--logit-bias", {27: 100}
    assert on_tiny(*flags).out == "\x1b\x1b\n"
    assert on_tiny(*flags, stdout=Terminal()).out == "\\x1b\\x1b\n"


def test_defaults_are_the_checkpoints_and_run_to_the_end_of_the_context(tiny, tiny_oracle, tmp_path, backend_name):
    model = shutil.copytree(tiny, tmp_path / "model")
    (model / "generation_config.json").write_text('{"do_sample": false, "max_new_tokens": 3}')
    flags = "--model", model, "--backend", backend_name, "--max-model-len", 24, "--max-num-seqs", 1
    (record,) = run("generate", *flags, "--prompt", "ab", "--json").records
    assert (len(record["token_ids"]), record["finish_reason"]) == (22, "length")
    models.assert_greedy(tiny_oracle, codes("ab"), record["token_ids"])


def test_flags_override_the_config_file(on_tiny, tiny, tmp_path):
    config = tmp_path / "config.yaml"
    drafter = f"speculative_config:\r\n  model: {tiny}\r\n  num_speculative_tokens: 5\r\n"
    config.write_bytes(f"model: absent\r\nmax_model_len: 8\r\n{drafter}".encode("utf-16"))
    flags = "--config", config, "--speculative-config", {"num_speculative_tokens": 1}
    (record,) = on_tiny("generate", *flags, "--prompt", "a", "--json").records
    assert (len(record["token_ids"]), record["decode_steps"]) == (7, 3)


@pytest.mark.parametrize(
    ("flags", "reason"), [(("--stop", "q", "--stop", "xx"), "xx"), (("--stop-token-ids", "5,120"), 120)]
)
def test_stops(on_tiny, flags, reason):
    (record,) = on_tiny("generate", "--prompt", "a", "--json", "--logit-bias", {120: 100}, *flags).records
    assert (record["text"], record["finish_reason"], record["stop_reason"]) == ("", "stop", reason)


def test_several_samples(on_tiny):
    flags = "generate", "--prompt", "a", "--n", 2, "--temperature", 2, "--seed", 1, "--max-tokens", 5
    (record,) = on_tiny(*flags, "--json", "--logprobs", 0).records
    first, second = record["outputs"]
    assert record["token_ids"] == first["token_ids"] != second["token_ids"]
    assert [int(*step) for step in second["logprobs"]] == second["token_ids"]
    assert on_tiny(*flags).out == f"[sample 1]\n{first['text']}\n[sample 2]\n{second['text']}\n"


def test_a_files_results_keep_their_order_around_bad_lines(on_tiny, tiny_oracle, tmp_path, monkeypatch):
    monkeypatch.setattr(completion, "_BATCHES_A_PART", 2)
    lines = [
        {"prompt": "a"},
        {"prompt": "x" * 20},  # finishes first, at the end of the context
        {"prompt_token_ids": [999]},
        {"turns": ["b"]},
        *[{"prompt": "y" * 24}] * 4,  # a part with nothing to run
        {"prompt_token_ids": [4]},
    ]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, lines)) + "\n\n{")
    done = on_tiny("generate", "--input", tmp_path / "p.jsonl", "--json", "--max-model-len", 24)
    assert done.status == 2
    assert [record["line"] for record in done.records] == [*range(1, 10), 11]
    assert [record["line"] for record in done.records if "error" in record] == [3, 5, 6, 7, 8, 11]
    good = [record for record in done.records if "error" not in record]
    for record, prompt in zip(good, ["a", "x" * 20, "user: b\nassistant:", "\x04"], strict=True):
        assert len(record["text"]) == 24 - len(prompt)
        models.assert_greedy(tiny_oracle, codes(prompt), record["token_ids"])
    assert re.search(r"p.jsonl, line 3: .*vocabulary.*line 5: .*too long.*; 6 lines failed\n$", done.err, re.S)


def test_prompts_can_come_from_a_pipe(on_tiny):
    reader, writer = os.pipe()
    os.write(writer, b'{"prompt": "a"}\n{"prompt": "b"}\n')
    os.close(writer)
    done = on_tiny("generate", "--input", f"/dev/fd/{reader}", "--max-tokens", 1, "--logit-bias", {120: 100})
    os.close(reader)
    assert (done.status, done.out) == (0, "[line 1]\nx\n[line 2]\nx\n")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ((), "either --prompt"),
        (("--prompt", "a", "--input", "p.txt"), "either --prompt"),
        (("--prompt", ""), "prompt is empty"),
        (("--prompt", "x" * 128), "too long"),
        (("--prompt", "\udce9"), "not valid Unicode"),
        (("--input", "absent.jsonl"), "Cannot read absent.jsonl"),
        (("--input", os.devnull), "has no prompts"),
        (("--prompt", "a", "--config", "absent.yaml"), "Cannot read absent.yaml"),
        (("--prompt", "a", "--top-p", 2), "top_p must be"),
        (("--prompt", "a", "--temperature", "nan"), "temperature must be"),
        (("--prompt", "a", "--logprobs", 1), "only printed with --json"),
        (("--prompt", "a", "--stop-token-ids", "a"), "must be integers"),
        (("--prompt", "a", "--logit-bias", {999: 1}), "in the vocabulary"),
        (("--prompt", "a", "--graph-config", "{mode: none}"), "--graph-config must be JSON"),
        (("--prompt", "a", "--graph-config", "[" * 100_000), "--graph-config must be JSON"),
        (("--prompt", "a", "--graph-config", "[]"), "must be a JSON object"),
        (("--prompt", "a", "--graph-config", {"mod": "none"}), "Did you mean 'mode'"),
        (("--prompt", "a", "--model", "./[b]\x1b"), r"./[b]\x1b does not exist"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_mistake_gets_one_line_before_weights_load(on_tiny, no_loading, flags, words):
    status, out, err = on_tiny("generate", *flags)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert words in err


def test_a_flag_may_be_spelt_with_underscores(on_tiny):
    (record,) = on_tiny("generate", "--prompt", "a_b", "--max_tokens=2", "--max_model_len", 16, "--json").records
    assert (record["prompt_token_ids"], len(record["token_ids"])) == (list(b"a_b"), 2)
