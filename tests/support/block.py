"""Tiny random block drafters in each dialect, a cache-free reference for them, and a way to see the engine's drafts.

`save(folder, "dspark")` is all that it takes for a drafter of any tiny target: see `Block` for the options.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn import functional

from specdec.drafters.block.backbone import Backbone
from specdec.drafters.block.drafter import BlockDrafter
from specdec.drafters.block.markov import DSpark
from specdec.drafters.block.selector import DFlash2
from specdec.worker.runner import Runner
from tests.support import eagle, models

KINDS = ("dflash", "dflash2", "dspark")
HEADS, KV_HEADS, HEAD_SIZE, MLP, EPS = 2, 1, 64, 40, 1e-5
RANK, GROUP, TOP_K, CANDIDATES = 12, 8, 5, 7
TOLERANCE = 2e-3  # for float32 logits of up to 10; any mis-wiring moves them by over 0.05
_CLASSES = {"dflash": "DFlashDraftModel", "dflash2": "DFlash2DraftModel", "dspark": "DSparkDraftModel"}
_MUSE = {"fc.weight": "encoder.fc.weight", "hidden_norm.weight": "encoder.output_norm_enc.weight"}


def save(folder, kind="dflash", dialect="speculators", **options):
    return Block(kind, **options).save(folder, dialect)


@dataclass
class Block:
    """What a drafter computes. `save` writes it in a dialect, and `draft_logits` computes it without the engine."""

    kind: str = "dflash"
    rows: int = 6
    taps: tuple = (0, 1)
    hidden: int = models.BASE["hidden_size"]
    vocabulary: int = models.VOCABULARY
    draft_vocabulary: int | None = None
    next_token: bool | None = None  # the layout; DSpark's by default
    windows: tuple = (None, None)
    causal: bool | None = None  # in the block; by default only with a window
    theta: float = 1000.0
    mask: int = 7
    own_tables: bool = False
    attention_bias: bool = False
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    markov: str | None = "vanilla"
    confidence: str | None = "markov"  # or "alone"
    conv_taps: int = 2
    top_k: int = TOP_K
    tensors: dict = field(init=False, repr=False)

    def __post_init__(self):
        generator = torch.Generator().manual_seed(5)
        self.next_token = self.kind == "dspark" if self.next_token is None else self.next_token
        if self.kind != "dspark":
            self.markov = self.confidence = None
        self.ids = torch.randperm(self.vocabulary, generator=generator)[: self.draft_vocabulary].sort().values
        self.tensors = {
            name: (0.6 if name.startswith(("markov", "candidate")) else 0.2) * torch.randn(shape, generator=generator)
            + ("norm" in name)
            for name, shape in self._shapes().items()
        }
        for name, tensor in self.tensors.items():
            if name.endswith("base_kernel"):
                tensor[:, 0] += 1
            elif name.endswith("kernel_projection.weight"):
                tensor *= 0.2
        if self.draft_vocabulary:
            self.tensors["d2t"] = self.ids - torch.arange(len(self.ids))
            self.tensors["t2d"] = torch.isin(torch.arange(self.vocabulary), self.ids)

    @property
    def drafts(self):
        return self.rows - (not self.next_token)

    def _shapes(self):
        hidden, shapes = self.hidden, {}

        def linear(name, outputs, inputs, bias=False):
            shapes.update({f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if bias else {}))

        linear("fc", hidden, len(self.taps) * hidden)
        shapes["hidden_norm.weight"] = shapes["norm.weight"] = (hidden,)
        for layer in (f"layers.{at}" for at in range(len(self.windows))):
            for part, heads in (("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS)):
                linear(f"{layer}.self_attn.{part}_proj", heads * HEAD_SIZE, hidden, self.attention_bias)
            linear(f"{layer}.self_attn.o_proj", hidden, HEADS * HEAD_SIZE, self.attention_bias)
            for part, shape in (("gate", (MLP, hidden)), ("up", (MLP, hidden)), ("down", (hidden, MLP))):
                linear(f"{layer}.mlp.{part}_proj", *shape)
            shapes |= {f"{layer}.{name}_layernorm.weight": (hidden,) for name in ("input", "post_attention")}
            shapes |= {f"{layer}.self_attn.{part}_norm.weight": (HEAD_SIZE,) for part in "qk"}
            for name in ("attention_conv", "mlp_conv") if self.kind == "dflash2" else ():
                shapes[f"{layer}.{name}.base_kernel"] = 2, self.conv_taps, hidden
                linear(f"{layer}.{name}.kernel_projection", 2 * self.conv_taps * hidden // GROUP, hidden)
        if self.kind == "dflash2":
            linear("candidate_selector.hidden_projection", RANK, hidden)
            for name in ("predecessor", "successor"):
                shapes[f"candidate_selector.{name}_codebook"] = self.vocabulary, RANK
        if self.markov:
            linear("markov_head.markov_w1", self.vocabulary, RANK)
            linear("markov_head.markov_w2", len(self.ids), RANK)
        if self.markov == "gated":
            linear("markov_head.gate_proj", RANK, hidden + RANK, True)
        if self.markov == "rnn":
            linear("markov_head.joint_proj", 3 * RANK, hidden + 2 * RANK, True)
        if self.confidence:
            linear("confidence_head.proj", 1, hidden + RANK * (self.confidence == "markov"), True)
        if self.own_tables:
            linear("embed_tokens", self.vocabulary, hidden)
        if self.own_tables or self.draft_vocabulary:
            linear("lm_head", len(self.ids), hidden)
        return shapes

    def save(self, folder, dialect="speculators"):
        """`dialect` is speculators, zlab (which is SpecForge's too), deepspec, muse or jetspec."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config(dialect)))
        names = _MUSE if dialect == "muse" else {}
        if dialect == "zlab":
            names = {name: f"{name}.weight" for name in self.tensors if name.endswith("codebook")}
        save_file({names.get(name, name): each for name, each in self.tensors.items()}, folder / "model.safetensors")
        return folder

    def layer_config(self):
        return {
            "model_type": "qwen3",
            "hidden_size": self.hidden,
            "intermediate_size": MLP,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "head_dim": HEAD_SIZE,
            "num_hidden_layers": len(self.windows),
            "vocab_size": self.vocabulary,
            "rms_norm_eps": EPS,
            "max_position_embeddings": 16,  # shorter than the tests' sequences
            "attention_bias": self.attention_bias,
            "rope_parameters": {"rope_type": "default", "rope_theta": self.theta},
            "layer_types": ["sliding_attention" if window else "full_attention" for window in self.windows],
            "use_sliding_window": any(self.windows),
            "sliding_window": max(filter(None, self.windows), default=None),
        }

    def own_keys(self):
        """Those that every dialect spells alike."""
        keys = {"block_size": self.rows, "mask_token_id": self.mask}
        scales = {"input_embedding_scale": self.embedding_scale, "output_multiplier": self.logit_scale}
        keys |= {key: value for key, value in scales.items() if value != 1}
        keys |= {"final_logit_softcapping": self.logit_cap} if self.logit_cap else {}
        if self.kind == "dflash2":
            keys |= {"conv_kernel_size": self.conv_taps, "conv_group_size": GROUP}
            keys |= {"selector_rank": RANK, "selector_top_k": self.top_k}
        if self.kind == "dspark":
            keys |= {"markov_rank": RANK * bool(self.markov), "markov_head_type": self.markov or "vanilla"}
            keys["enable_confidence_head"] = bool(self.confidence)
            keys["confidence_head_with_markov"] = self.confidence == "markov"
        return keys

    def config(self, dialect):
        layer, keys = self.layer_config(), self.own_keys()
        if dialect == "speculators":
            return keys | {
                "speculators_model_type": self.kind,
                "architectures": [_CLASSES[self.kind]],
                "transformer_layer_config": layer,
                "aux_hidden_state_layer_ids": self.taps,
                "draft_vocab_size": len(self.ids),
                "sample_from_anchor": self.next_token,
                "sliding_window_non_causal": self.causal is False,
            }
        keys["target_layer_ids"] = [tap - 1 for tap in self.taps]
        if self.next_token != (self.kind == "dspark"):
            keys["sample_from_anchor"] = self.next_token
        if dialect == "muse":  # its window leaves out the row itself
            layer = {key: value for key, value in layer.items() if key not in ("vocab_size", "use_sliding_window")}
            layer |= {"model_type": "muse_glimmer_assistant", "sliding_window": (layer["sliding_window"] or 2) - 1}
            return layer | keys | {"architectures": ["MuseGlimmerAssistantModel"]}
        if dialect == "jetspec":
            keys["causal_head"] = self.causal
        elif self.causal is not None:
            layer["is_causal"] = self.causal
        if dialect == "deepspec":
            return layer | keys | {"architectures": ["Qwen3DSparkModel"]}
        return layer | {
            "architectures": [_CLASSES[self.kind]],
            "block_size": keys.pop("block_size"),
            "dflash_config": keys,
        }

    @torch.no_grad()
    def draft_logits(self, target, history, drafts):
        """What each of `drafts` was sampled from, but for DFlash 2's selector. `target` is transformers' model."""
        return self.logits_from(self.states(target, history), target.lm_head, history, drafts)

    @torch.no_grad()
    def states(self, target, history):
        return self.states_from(eagle.features(target, history[:-1], self.taps), target.model.embed_tokens, history)

    @torch.no_grad()
    def states_from(self, parts, embed_tokens, history):
        """One for each draft, from the target's hidden states for all of `history` but its last token."""
        context = self._norm("hidden_norm", self._linear("fc", torch.cat(parts, -1)))
        embedding = self.tensors.get("embed_tokens.weight", embed_tokens.weight)
        stream = embedding[[history[-1], *[self.mask] * (self.rows - 1)]] * self.embedding_scale
        for at, window in enumerate(self.windows):
            layer = f"layers.{at}"
            x = self._norm(f"{layer}.input_layernorm", stream)
            y = self._attention(
                f"{layer}.self_attn", context, self._convolved(f"{layer}.attention_conv", 0, x, x), window
            )
            stream = stream + self._convolved(f"{layer}.attention_conv", 1, x, y)
            x = self._norm(f"{layer}.post_attention_layernorm", stream)
            y = self._convolved(f"{layer}.mlp_conv", 0, x, x)
            y = functional.silu(self._linear(f"{layer}.mlp.gate_proj", y)) * self._linear(f"{layer}.mlp.up_proj", y)
            stream = stream + self._convolved(f"{layer}.mlp_conv", 1, x, self._linear(f"{layer}.mlp.down_proj", y))
        return self._norm("norm", stream)[-self.drafts :]

    @torch.no_grad()
    def logits_from(self, states, lm_head, history, drafts):
        logits = states[: len(drafts)] @ self.tensors.get("lm_head.weight", lm_head.weight).T * self.logit_scale
        logits = (logits / self.logit_cap).tanh() * self.logit_cap if self.logit_cap else logits
        memory = torch.zeros(RANK)
        for at, previous in enumerate([history[-1], *drafts[:-1]] if self.markov else ()):
            code = self.tensors["markov_head.markov_w1.weight"][previous]
            if self.markov == "gated":
                code = code * self._linear("markov_head.gate_proj", torch.cat([states[at], code])).sigmoid()
            if self.markov == "rnn":
                keep, new, out = self._linear("markov_head.joint_proj", torch.cat([memory, code, states[at]])).chunk(3)
                memory, code = keep.sigmoid() * memory + (1 - keep.sigmoid()) * new.tanh(), out.tanh()
            logits[at] += self._linear("markov_head.markov_w2", code)
        return logits

    def selector_bias(self, state, previous):
        """What DFlash 2 adds to every token's logit at the place of `state`."""
        before, after = (self.tensors[f"candidate_selector.{name}_codebook"] for name in ("predecessor", "successor"))
        return after @ (before[previous] * self._linear("candidate_selector.hidden_projection", state))

    def chances(self, states, history, drafts):
        x = states[: len(drafts)]
        if self.confidence == "markov":
            x = torch.cat([x, self.tensors["markov_head.markov_w1.weight"][[history[-1], *drafts[:-1]]]], 1)
        return self._linear("confidence_head.proj", x)[:, 0].sigmoid().cumprod(0)

    def _convolved(self, name, side, normed, z):
        if self.kind != "dflash2":
            return z
        dynamic = self._linear(f"{name}.kernel_projection", normed).view(self.rows, 2, self.conv_taps, -1)
        weights = self.tensors[f"{name}.base_kernel"][side] + dynamic[:, side].repeat_interleave(GROUP, -1)
        reach = [range(min(self.conv_taps, row + 1)) for row in range(self.rows)]
        return torch.stack([sum(weights[row, back] * z[row - back] for back in own) for row, own in enumerate(reach)])

    def _attention(self, name, context, x, window):
        both = torch.cat([context, x])
        index = torch.arange(len(both))
        q, k, v = (self._linear(f"{name}.{part}_proj", both).unflatten(1, (-1, HEAD_SIZE)) for part in "qkv")
        turn = torch.polar(torch.ones(()), index[:, None] * self.theta ** (-torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE))

        def rotated(part, heads):
            turned = torch.complex(*self._norm(f"{name}.{part}_norm", heads).transpose(0, 1).chunk(2, -1)) * turn
            return torch.cat([turned.real, turned.imag], -1)

        back = index[:, None] - index
        causal = bool(window) if self.causal is None else self.causal
        seen = (back.abs() < (window or len(both))) & ((back >= 0) | (not causal))
        attended = functional.scaled_dot_product_attention(
            rotated("q", q), rotated("k", k), v.transpose(0, 1), seen, enable_gqa=True
        )
        return self._linear(f"{name}.o_proj", attended.transpose(0, 1).flatten(1)[len(context) :])

    def _linear(self, name, x):
        return functional.linear(x, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))

    def _norm(self, name, x):
        return functional.rms_norm(x, x.shape[-1:], self.tensors[f"{name}.weight"], EPS)


def watch_drafts(monkeypatch):
    """A list that the next engines add an `eagle.Draft` to, for every unfinished request in every chain's step.

    The logits are copied to a table inside the draft graph, so that they are those of a replay.
    """
    seen = []
    bind, block, extend, logits_of, run = (
        BlockDrafter.bind,
        BlockDrafter._block,
        BlockDrafter.extend,
        Backbone.logits,
        Runner._run,
    )

    def watched_bind(self, ops, slots):
        bind(self, ops, slots)
        shape = len(slots.lengths), self._wiring.drafts, self._backbone.columns
        self._backbone.seen = torch.zeros(shape, device=slots.lengths.device)

    def watched_block(self, running, depth):
        self._backbone.slots = None if self._wiring.markov else running.slots
        return block(self, running, depth)

    def watched_logits(self, states):
        logits = logits_of(self, states)
        if self.slots is not None:
            self.seen[:, : logits.shape[1]][self.slots] = logits.float()
        return logits

    def watched_extend(self, drafts, logits, running, vocabulary=None):
        self._backbone.seen[:, drafts.shape[1]][running.slots] = logits.float()
        return extend(self, drafts, logits, running, vocabulary)

    def watched_run(runner, plan):
        step, slots = runner.step, runner.step.slots
        lengths, limits, tokens = slots.lengths.tolist(), slots.limits.tolist(), slots.tokens.tolist()
        result = run(runner, plan)
        if plan.depth and plan.decode_slots and isinstance(step.drafter, BlockDrafter):
            logits = step.drafter._backbone.seen.cpu().clone()
            drafted = step.buffers.drafts.view(len(plan.decode_slots)).tolist()
            for slot, drafts in zip(plan.decode_slots, drafted, strict=True):
                if lengths[slot] < limits[slot]:
                    history = tokens[slot][: lengths[slot]]
                    seen.append(eagle.Draft(history, drafts[: plan.depth], logits[slot, : plan.depth]))
        return result

    monkeypatch.setattr(BlockDrafter, "bind", watched_bind)
    monkeypatch.setattr(BlockDrafter, "_block", watched_block)
    monkeypatch.setattr(BlockDrafter, "extend", watched_extend)
    monkeypatch.setattr(Backbone, "logits", watched_logits)
    monkeypatch.setattr(Runner, "_run", watched_run)
    return seen


@dataclass
class Extra:
    """What else a drafter would have said in the step of an `eagle.Draft`."""

    chances: torch.Tensor  # (depth,)
    tokens: torch.Tensor  # the lattice's, (depth, CANDIDATES)
    logprobs: torch.Tensor  # (depth, parents, CANDIDATES)


def watch_extras(monkeypatch):
    """Like `watch_drafts`, for engines that run one request at a time."""
    seen, tables, run = [], [], Runner._run

    def watching(propose):
        def watched(self, running, depth):
            self.wants_chances = True
            lattice, draft = self.lattice(running, depth, CANDIDATES), propose(self, running, depth)
            parts = [each[0] for each in (draft.chances, *lattice)]
            if not tables:  # the first pass is not captured
                tables.extend(map(torch.empty_like, parts))
            for table, part in zip(tables, parts, strict=True):
                table.copy_(part)
            self.wants_chances = False
            return draft._replace(chances=None)

        return watched

    def watched_run(runner, plan):
        result = run(runner, plan)
        if plan.depth and plan.decode_slots:
            seen.append(Extra(*(table.cpu().clone() for table in tables)))
        return result

    for kind in (BlockDrafter, DFlash2, DSpark):
        monkeypatch.setattr(kind, "propose", watching(kind.propose))
    monkeypatch.setattr(Runner, "_run", watched_run)
    return seen
