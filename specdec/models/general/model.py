"""A transformers model, with our modules in it and its weights taken, as a `Model`."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import hal
from specdec.models.architecture import Architecture
from specdec.models.caches import Caches
from specdec.models.general import attention, modules
from specdec.models.general.classes import construct, is_within, use_attention
from specdec.models.general.passes import Passes
from specdec.models.general.plan import Plan, layer_input
from specdec.models.layers.rotary import Rotary
from specdec.models.layers.vocabulary import Embedding, OutputHead
from specdec.models.names import EMBEDDING, HEAD
from specdec.models.reads import Reads
from specdec.models.weights import Weights
from specdec.state.batch import ForwardBatch

_STREAM_COPIES = 12  # as in `Decoder`, and a norm of the model's own may hold several more in float32


class GeneralModel:
    def __init__(self, weights: Weights, arch: Architecture, config: Any, plan: Plan) -> None:
        self._context = context = weights.context
        self.arch, self.group, anatomy = arch, context.group, plan.anatomy
        self._reads, self._widest = Reads(), 0
        model = construct(config, context.dtype)
        self.embedding = Embedding(weights, EMBEDDING, arch.vocabulary, arch.hidden)
        ours = self._replacements(weights, model, plan)
        ours[anatomy.embedding] = _Embedding(
            context, self.embedding, plan.embedding_scale, model.get_input_embeddings()
        )
        tied = arch.tied and not weights.has(f"{HEAD}.weight")
        self.head = OutputHead(weights, self.embedding if tied else HEAD, arch.vocabulary, arch.hidden)
        own_head = model.get_output_embeddings()
        bias = None if own_head.bias is None else weights.take(f"{HEAD}.bias", arch.vocabulary)
        ours[anatomy.head] = modules.Rowwise(context, _Head(self.head, bias), own_head)
        for path, module in ours.items():
            model.set_submodule(path, module)
        self._take_the_rest(weights, model, plan)
        for path in filter(None, plan.eager):
            hal.eager(model.get_submodule(path))

        self._attention = [
            attention.PagedAttention(weights, anatomy.name(call.module), call) for call in plan.attention
        ]
        self.caches, self.rotary = Caches(self._attention), Rotary(context, arch)
        self._layers = [model.get_submodule(path) for path in plan.layers]
        use_attention(model.get_submodule(anatomy.trunk), attention.NAME)
        self._passes = Passes(model, anatomy)

    def __call__(self, tokens: Tensor, batch: ForwardBatch, taps: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        # Padding may lie past the end of a table of positions.
        positions = batch.each(lambda segment: segment.index.flatten().clamp(max=self.arch.max_positions - 1))
        tapped: dict[int, Tensor] = {}

        def tap(at: int, _: nn.Module, args: Any, kwargs: Any) -> None:
            tapped[at] = layer_input(args, kwargs).flatten(1).to(self._context.dtype, copy=True)

        with attention.attending(self._attention, self.rotary(batch), batch), ExitStack() as hooks:
            for at in set(taps) - {len(self._layers)}:
                hooks.enter_context(self._layers[at].register_forward_pre_hook(partial(tap, at), with_kwargs=True))
            hidden = tapped[len(self._layers)] = self._passes.hidden(tokens, positions).to(self._context.dtype)
        return hidden, [tapped[at] for at in taps]

    def logits(self, hidden: Tensor) -> Tensor:
        return self._passes.logits(hidden).to(self._context.dtype)

    def reads(self, logits: bool = True) -> Reads:
        own = self._reads + self.head.reads if logits else self._reads
        return sum((layer.cache_reads for layer in self._attention), own)

    def activations(self) -> int:
        return _STREAM_COPIES * self.arch.hidden + self._widest + max(layer.activations for layer in self._attention)

    def _replacements(self, weights: Weights, model: Any, plan: Plan) -> dict[str, nn.Module]:
        context, name, own = self._context, plan.anatomy.name, model.get_submodule
        ours: dict[str, nn.Module] = {}
        for paths in plan.linears:
            siblings = modules.Siblings(weights, {name(path): own(path) for path in paths})
            ours |= {path: modules.Sibling(context, siblings, at, own(path)) for at, path in enumerate(paths)}
            self._count(siblings.reads, 4 * sum(siblings.sizes))
        for path, norm in plan.norms.items():
            function = modules.Norm(weights, name(path), len(own(path).weight), norm)
            ours[path] = modules.Rowwise(context, function, own(path))
        for path, form in plan.mlps.items():
            ours[path] = modules.Rowwise(context, mlp := modules.Mlp(weights, model, plan.anatomy, form))
            self._count(mlp.reads, mlp.activations)
        for path, (activation, chosen) in plan.experts.items():
            ours[path] = experts = modules.Experts(weights, name(path), own(path), activation)
            self._count(experts.expert_reads * chosen, experts.expert_activations * chosen + 8 * experts.num_experts)
        return ours

    def _take_the_rest(self, weights: Weights, model: Any, plan: Plan) -> None:
        """What the model's own code reads. The tensors of modules that text does not pass through are dropped."""
        context, wide = self._context, model._get_dtype_plan(self._context.dtype)
        for path, module in model.named_modules():
            for table in (module._parameters, module._buffers):
                for key, blank in table.items():
                    whole = f"{path}.{key}".lstrip(".")
                    name, is_buffer = plan.anatomy.name(whole), table is module._buffers
                    if blank is None or path not in plan.used:
                        table[key] = None
                    elif is_buffer and (key in module._non_persistent_buffers_set or not weights.has(name)):
                        table[key] = blank.to(context.device)
                    else:
                        kept_wide = any(re.search(pattern.replace("*", ".*"), whole) for pattern in wide)
                        table[key] = weights.take(name, *blank.shape, dtype=torch.float32 if kept_wide else blank.dtype)
                        if (
                            blank.ndim > 1
                            and not isinstance(module, nn.Embedding)
                            and is_within(path, plan.anatomy.layers)
                        ):
                            self._count(Reads(table[key].nbytes), 4 * blank.numel() // min(blank.shape[-2:]))

    def _count(self, reads: Reads, activations: int) -> None:
        self._reads, self._widest = self._reads + reads, max(self._widest, activations)


class _Embedding(modules.Rowwise):
    def __init__(self, context: Any, table: Embedding, scale: float, like: Any) -> None:
        super().__init__(context, table.__getitem__, like)
        self._scale = float(torch.tensor(scale, dtype=context.dtype))

    def forward(self, tokens: Tensor) -> Tensor:
        rows = self._function(tokens.flatten()).view(*tokens.shape, -1)
        return rows if self._scale == 1 else rows * self._scale


class _Head:
    def __init__(self, head: OutputHead, bias: Tensor | None) -> None:
        self._head, self._bias = head, bias

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._head(hidden) if self._bias is None else self._head(hidden) + self._bias
