"""Tiny random EAGLE heads in each dialect, a cache-free reference for them, and a way to see the engine's drafts."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from specdec import SamplingParams
from specdec.drafters import eagle
from specdec.drafters.chain import Chain
from specdec.worker.runner import Runner
from tests.support import models

DEPTH = 8
TAPS_KEY = "eagle_aux_hidden_state_layer_ids"
HEADS, KV_HEADS, HEAD_SIZE, MLP, EPS = 2, 1, 64, 40, 1e-5
TARGET_HIDDEN = models.BASE["hidden_size"]
TOLERANCE = 5e-3  # for float32 logits of up to 100; any mis-wiring moves them by over 0.1


def make_target(folder, **config):
    """Its RoPE base is not the heads', so that using the wrong one shows."""
    rope = {"rope_type": "default", "rope_theta": 500_000.0}
    return models.make_model(folder, **({"num_hidden_layers": DEPTH, "rope_parameters": rope} | config))


@dataclass
class Head:
    """What a head computes. `save` writes it in a dialect, and `draft_logits` computes it without the engine."""

    version: int = 3
    hidden: int = TARGET_HIDDEN
    taps: tuple | None = (1, 3, 6)  # None: the final hidden state, with no projection
    draft_vocabulary: int = 100
    windows: tuple = (None,)
    theta: float = 1000.0
    own_embedding: bool = False
    own_head: bool = True
    qk_norm: bool = False
    attention_bias: bool = False
    fc_bias: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_before_residual: bool = False
    norm_output: bool = False
    layernorms: bool = False
    tensors: dict = field(init=False, repr=False)

    def __post_init__(self):
        generator = torch.Generator().manual_seed(3)
        if self.version == 1:
            self.taps, self.draft_vocabulary = None, models.VOCABULARY
        self.tensors = {
            name: 0.2 * torch.randn(shape, generator=generator) + ("norm" in name) for name, shape in self._shapes()
        }
        self.ids = torch.randperm(models.VOCABULARY, generator=generator)[: self.draft_vocabulary].sort().values
        if self.draft_vocabulary < models.VOCABULARY:
            self.tensors["d2t"] = self.ids - torch.arange(len(self.ids))
            self.tensors["t2d"] = torch.isin(torch.arange(models.VOCABULARY), self.ids)

    def _shapes(self):
        hidden, third, count = self.hidden, self.version == 3, len(self.taps or ())
        norms, linears = {}, {}
        for at in range(len(self.windows)):
            layer, inputs = f"layers.{at}", 2 * hidden if third and not at else hidden
            for part, heads in (("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS)):
                linears[f"{layer}.self_attn.{part}_proj"] = heads * HEAD_SIZE, inputs, self.attention_bias
            linears[f"{layer}.self_attn.o_proj"] = hidden, HEADS * HEAD_SIZE, self.attention_bias and third
            linears[f"{layer}.mlp.gate_proj"] = linears[f"{layer}.mlp.up_proj"] = MLP, hidden, False
            linears[f"{layer}.mlp.down_proj"] = hidden, MLP, False
            norms[f"{layer}.post_attention_layernorm"] = hidden
            if third or at or self.layernorms:
                norms[f"{layer}.input_layernorm"] = hidden
            if self.qk_norm:
                norms[f"{layer}.self_attn.q_norm"] = norms[f"{layer}.self_attn.k_norm"] = HEAD_SIZE
        if third:
            norms["norm"] = norms["layers.0.hidden_norm"] = hidden
        if self.layernorms:
            norms["embedding_layernorm"] = norms["pre_lm_head_layernorm"] = hidden
        if self.norm_before_fc:
            norms["input_norm"] = count * TARGET_HIDDEN
        if self.fc_norm:
            norms |= {f"fc_norm.{at}": TARGET_HIDDEN for at in range(count)}
        if count or not third:
            linears["fc"] = hidden, count * TARGET_HIDDEN or 2 * hidden, self.fc_bias
        if self.own_embedding:
            linears["embed_tokens"] = models.VOCABULARY, hidden, False
        if self.own_head:
            linears["lm_head"] = self.draft_vocabulary, hidden, False
        yield from ((f"{name}.weight", (size,)) for name, size in norms.items())
        for name, (outputs, inputs, bias) in linears.items():
            yield f"{name}.weight", (outputs, inputs)
            if bias:
                yield f"{name}.bias", (outputs,)

    def save(self, folder, dialect="speculators"):
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self._config(dialect)))
        renames = {
            (3, "safeailab"): {"layers.0": "midlayer"},
            (3, "specforge"): {"layers.0": "midlayer"},
            (1, "speculators"): {"layers.0": "transformer", "fc": "fusion_fc"},
        }.get((self.version, dialect), {})
        tensors = self.tensors
        for old, new in renames.items():
            tensors = {(new + n.removeprefix(old) if n.startswith(f"{old}.") else n): t for n, t in tensors.items()}
        if dialect == "safeailab":
            torch.save(tensors, folder / "pytorch_model.bin")
        else:
            save_file(tensors, folder / "model.safetensors")
        return folder

    def _config(self, dialect):
        layer = {
            "model_type": "qwen3" if self.qk_norm else "llama",
            "hidden_size": self.hidden,
            "intermediate_size": MLP,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "head_dim": HEAD_SIZE,
            "num_hidden_layers": len(self.windows),
            "vocab_size": models.VOCABULARY,
            "rms_norm_eps": EPS,
            "max_position_embeddings": 16,  # shorter than the tests' sequences
            "attention_bias" if self.version == 3 else "qkv_bias": self.attention_bias,
        }
        if any(self.windows):
            kinds = ["sliding_attention" if window else "full_attention" for window in self.windows]
            layer |= {"layer_types": kinds, "sliding_window": max(filter(None, self.windows))}
        flags = ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output", "layernorms")
        top = {flag: True for flag in flags if getattr(self, flag)}
        if self.version == 3:
            top["draft_vocab_size"] = self.draft_vocabulary
        if self.hidden != TARGET_HIDDEN:
            top["target_hidden_size"] = TARGET_HIDDEN
        if dialect == "speculators":
            layer["rope_parameters"] = {"rope_type": "default", "rope_theta": self.theta}
            third = {TAPS_KEY: self.taps, "norm_before_residual": self.norm_before_residual}
            return {
                "speculators_model_type": "eagle3" if self.version == 3 else "eagle",
                "transformer_layer_config": layer,
                **top,
                **(third if self.version == 3 else {"fusion_bias": self.fc_bias}),
            }
        config = layer | top | {"rope_theta": self.theta, "architectures": ["LlamaForCausalLM"], "bias": self.fc_bias}
        if dialect == "specforge":
            config["architectures"] = ["Eagle3Qwen3ForCausalLM" if self.qk_norm else "LlamaForCausalLMEagle3"]
            declared = {TAPS_KEY: [tap - 1 for tap in self.taps]} if self.taps else {"use_aux_hidden_state": False}
            config["eagle_config"] = declared
        return config

    @torch.no_grad()
    def draft_logits(self, target, history, drafts):
        """The logits that each of `drafts` was sampled from. Every step reads the whole sequence again."""
        parts = features(target, history[:-1], self.taps)
        return self.logits_from(parts, target.model.embed_tokens, target.lm_head, history, drafts)

    @torch.no_grad()
    def logits_from(self, parts, embed_tokens, lm_head, history, drafts, places=None):
        """`places` has each row's position for each frequency, where that is not its index."""
        hidden, tokens = self._merge(parts), list(history[1:])
        embedding = self.tensors.get("embed_tokens.weight", embed_tokens.weight)
        head = self.tensors.get("lm_head.weight", lm_head.weight[self.ids])
        logits = []
        for token in drafts:
            state = self._forward(embedding[tokens], hidden, places)[-1:]
            normed = self._norm("norm" if self.version == 3 else "pre_lm_head_layernorm", state)
            logits.append(normed @ head.T)
            hidden = torch.cat([hidden, normed if self.norm_output or self.version == 1 else state])
            tokens.append(token)
        return torch.cat(logits)

    def _merge(self, parts):
        if not self.taps:
            return parts[0]
        joined = torch.cat([self._norm(f"fc_norm.{at}", part) for at, part in enumerate(parts)], -1)
        return self._linear("fc", self._norm("input_norm", joined))

    def _forward(self, embedded, hidden, places):
        if self.version == 3:
            normed = self._norm("layers.0.hidden_norm", hidden)
            stream = normed if self.norm_before_residual else hidden
        else:
            stream = self._linear("fc", torch.cat([self._norm("embedding_layernorm", embedded), hidden], -1))
        for at, window in enumerate(self.windows):
            layer = f"layers.{at}"
            if self.version == 3 and at == 0:
                x = torch.cat([self._norm(f"{layer}.input_layernorm", embedded), normed], -1)
            else:
                x = self._norm(f"{layer}.input_layernorm", stream)
            stream = stream + self._attention(f"{layer}.self_attn", x, window, places)
            x = self._norm(f"{layer}.post_attention_layernorm", stream)
            gate, up = self._linear(f"{layer}.mlp.gate_proj", x), self._linear(f"{layer}.mlp.up_proj", x)
            stream = stream + self._linear(f"{layer}.mlp.down_proj", functional.silu(gate) * up)
        return stream

    def _attention(self, name, x, window, places):
        index = torch.arange(len(x))
        q, k, v = (self._linear(f"{name}.{part}_proj", x).view(len(x), -1, HEAD_SIZE).transpose(0, 1) for part in "qkv")
        places = index[:, None] if places is None else places[: len(x)]
        angles = places * self.theta ** (-torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)

        def rotate(heads):
            turned = torch.complex(*heads.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
            return torch.cat([turned.real, turned.imag], -1)

        q, k = rotate(self._norm(f"{name}.q_norm", q)), rotate(self._norm(f"{name}.k_norm", k))
        back = index[:, None] - index
        seen = (back >= 0) & (back < (window or len(x)))
        attended = functional.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)
        return self._linear(f"{name}.o_proj", attended.transpose(0, 1).flatten(1))

    def _linear(self, name, x):
        return functional.linear(x, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))

    def _norm(self, name, x):
        """A norm that the head does not have changes nothing."""
        weight = self.tensors.get(f"{name}.weight")
        return x if weight is None else functional.rms_norm(x, x.shape[-1:], weight, EPS)


@torch.no_grad()
def features(target, tokens, taps):
    """transformers' hidden states entering the layers `taps`, or with none, its final and normed one."""
    states = target.model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    return [states[tap][0] for tap in taps or [-1]]


def edit_config(folder, **changes):
    """A None removes its key."""
    path = Path(folder) / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
    return folder


def edit_tensors(folder, changes):
    """A None removes its tensor."""
    path = Path(folder) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in (load_file(path) | changes).items() if tensor is not None}
    save_file(tensors, path)
    return folder


@dataclass
class Draft:
    history: list
    tokens: list
    logits: torch.Tensor  # (k, draft vocabulary)


class _Watched(Chain):
    """Copies its logits to a table inside the draft graph, so that they are those of a replay."""

    def bind(self, ops, slots):
        super().bind(ops, slots)
        head = self._head
        size = head.embedding.tokens if head.vocabulary is None else len(head.vocabulary)
        self.logits = head.embedding.zeros(0).new_zeros(8, len(slots.lengths), size)

    def extend(self, drafts, logits, rows, vocabulary=None):
        self.logits[drafts.shape[1]][rows.slots] = logits
        return super().extend(drafts, logits, rows, vocabulary)


def watch_drafts(monkeypatch):
    """A list that the next engines add a `Draft` to, for every unfinished request in every decode step."""
    seen, decode = [], Runner._run

    def watched(runner, plan):
        step, slots = runner.step, runner.step.slots
        lengths, limits, tokens = slots.lengths.tolist(), slots.limits.tolist(), slots.tokens.tolist()
        depth, passes = decode(runner, plan)
        if depth and isinstance(step.drafter, _Watched):
            logits = step.drafter.logits.cpu().to(torch.float32, copy=True)
            drafted = step.buffers.drafts.view(len(plan.decode_slots)).tolist()
            for slot, drafts in zip(plan.decode_slots, drafted, strict=True):
                if lengths[slot] < limits[slot]:
                    seen.append(Draft(tokens[slot][: lengths[slot]], drafts[:depth], logits[:depth, slot]))
        return depth, passes

    monkeypatch.setattr(eagle, "Chain", _Watched)
    monkeypatch.setattr(Runner, "_run", watched)
    return seen


def worst_error(drafts, reference):
    """The furthest that any of `drafts`' logits is from `reference(history, tokens)`. A NaN wins."""
    return float(
        torch.stack([(each.logits - reference(each.history, each.tokens)).abs().max() for each in drafts]).max()
    )


def drafting(folder, k=3, **keys):
    """A `speculative_config` with a fixed depth: the engine's own choice depends on the clock."""
    return {"model": folder, "num_speculative_tokens": k, **keys}


def hot(max_tokens=12, seed=0, **options):
    """Head and target sample with the same noise, so at this temperature even a random head is often accepted."""
    return SamplingParams(temperature=6, seed=seed, max_tokens=max_tokens, **options)
