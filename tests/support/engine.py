"""Handles for steering an engine in tests."""

from dataclasses import replace

import torch

import hal
from specdec import SamplingParams
from specdec.drafters.base import Draft, Drafter, DrafterSpec
from specdec.worker import loading
from tests.support.models import VOCABULARY


def greedy(max_tokens=12, **options):
    return SamplingParams(temperature=0, max_tokens=max_tokens, **options)


def engine_of(llm):
    return llm._frontend.engine


def worker_of(llm):
    return engine_of(llm).executor.worker


def step_of(llm):
    return worker_of(llm).runner.step


def mixers_of(owner):
    """The layers' mixers, of a model or a drafter."""
    return owner.caches._layers


def decode_graphs(llm):
    """Counts by type, without those for prompts, which only some backends have."""
    return {kind: count for kind, count in llm.stats()["graphs"].items() if kind not in ("prefill", "mixed")}


def backend_with(name, **capabilities):
    """On the CPU, `overlap=True` makes the host lag the device by a step, as it does on a GPU."""
    backend = hal.load_backend(name)
    backend.capabilities = replace(backend.capabilities, **capabilities)
    return backend


class Scripted(Drafter):
    """Knows each request's future, by its first token.

    `script(request, length)` gives (drafts, of which right) for a request that has `length` tokens.
    """

    def __init__(self, sequences, script, device):
        longest = max(map(len, sequences)) + 32
        futures, plans = torch.zeros(VOCABULARY, longest).long(), torch.zeros(VOCABULARY, longest, 2).long()
        assert len({sequence[0] for sequence in sequences}) == len(sequences)
        for at, sequence in enumerate(sequences):
            futures[sequence[0], : len(sequence)] = torch.tensor(sequence)
            plans[sequence[0]] = torch.tensor([script(at, length) for length in range(longest)])
        self.futures, self.plans = futures.to(device), plans.to(device)

    def propose(self, running, count):
        who, lengths = self.slots.tokens[running.slots, 0], running.starts + 1
        column, plan = torch.arange(count, device=who.device), self.plans[who, lengths]
        future = self.futures[who[:, None], lengths[:, None] + column]
        return Draft((future + (column >= plan[:, 1:])) % VOCABULARY, plan[:, 0])


def use_script(monkeypatch, outputs, k, script=None):
    """The next engines draft from `outputs` of a plain run. By default every draft is right."""
    sequences = [output.prompt_token_ids + output.outputs[0].token_ids for output in outputs]

    def build(context, target):
        return (
            Drafter()
            if context.device.type == "meta"
            else Scripted(sequences, script or (lambda *_: (k, k)), context.device)
        )

    monkeypatch.setattr(loading, "select_drafter", lambda config, target: DrafterSpec("scripted", k, build))


def cache_of(llm):
    """A copy of every layer's keys and values, the drafter's too, as (tensor, cache slot, channels)."""
    step = step_of(llm)
    caches = [each.cache for each in mixers_of(step.model) + mixers_of(step.drafter) if each.cache_spec.token_bytes]
    return torch.stack([pages.flatten(0, 1).flatten(1) for c in caches for pages in (c.keys, c.values)]).cpu()
