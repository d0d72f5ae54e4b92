"""Building a transformers model with our modules in it, and taking its weights."""

import re
from typing import Any

import torch
from torch import Tensor, nn

import hal
from specdec.models.general import modules
from specdec.models.general.classes import construct, is_within
from specdec.models.general.plan import Plan
from specdec.models.layers.vocabulary import Embedding, OutputHead
from specdec.models.names import EMBEDDING, HEAD
from specdec.models.reads import Reads
from specdec.models.weights import Weights


class Assembly:
    def __init__(self, weights: Weights, config: Any, plan: Plan) -> None:
        self._weights, self._plan, context, anatomy = weights, plan, weights.context, plan.anatomy
        self.model = model = construct(config, context.dtype)
        self.reads = Reads()  # of the layers' weights
        self.activations = 0  # the most that one of those modules holds for each token

        self.embedding = Embedding(weights, EMBEDDING, plan.vocabulary, plan.hidden)
        ours = self._replacements()
        tied, head = plan.tied and not weights.has(f"{HEAD}.weight"), model.get_output_embeddings()
        self.head = OutputHead(weights, self.embedding if tied else HEAD, plan.vocabulary, plan.hidden)
        bias = None if head.bias is None else weights.take(f"{HEAD}.bias", plan.vocabulary)
        ours[anatomy.head] = modules.Rowwise(context, modules.Head(self.head, bias), head)
        table = model.get_input_embeddings()
        ours[anatomy.embedding] = modules.Lookup(context, self.embedding, plan.embedding_scale, table)
        for path, module in ours.items():
            model.set_submodule(path, module)

        for path, module in model.named_modules():
            for tensors in (module._parameters, module._buffers):
                for key, blank in tensors.items():
                    unused = blank is None or path not in plan.used
                    tensors[key] = None if unused else self._take(path, module, key, blank)
        for path in filter(None, plan.eager):
            hal.eager(model.get_submodule(path))

    def _replacements(self) -> dict[str, nn.Module]:
        weights, plan, own = self._weights, self._plan, self.model.get_submodule
        context, name = weights.context, plan.anatomy.name
        ours: dict[str, nn.Module] = {}
        for paths in filter(None, ([path for path in group if not self._is_wide(path)] for group in plan.linears)):
            siblings = modules.Siblings(weights, {name(path): own(path) for path in paths})
            ours |= {path: modules.Sibling(context, siblings, at, own(path)) for at, path in enumerate(paths)}
            self._count(siblings.reads, 4 * sum(siblings.sizes))
        for path, norm in plan.norms.items():
            function = modules.Norm(weights, name(path), len(own(path).weight), norm)
            ours[path] = modules.Rowwise(context, function, own(path))
        for path, form in plan.mlps.items():
            ours[path] = modules.Rowwise(context, mlp := modules.Mlp(weights, self.model, plan.anatomy, form))
            self._count(mlp.reads, mlp.activations)
        for path, (activation, chosen) in plan.experts.items():
            ours[path] = experts = modules.Experts(weights, name(path), own(path), activation)
            self._count(experts.expert_reads * chosen, experts.expert_activations * chosen + 8 * experts.num_experts)
        return ours

    def _take(self, path: str, module: nn.Module, key: str, blank: Tensor) -> Tensor:
        """A tensor that the model's own code reads."""
        weights, anatomy, whole = self._weights, self._plan.anatomy, f"{path}.{key}".lstrip(".")
        if key in module._non_persistent_buffers_set or (key in module._buffers and weights.is_dummy):
            return blank.to(weights.context.device)
        tensor = weights.take(anatomy.name(whole), *blank.shape, dtype=self._dtype(whole, blank))
        if blank.ndim > 1 and not isinstance(module, nn.Embedding) and is_within(path, anatomy.layers):
            self._count(Reads(tensor.nbytes), 4 * blank.numel() // min(blank.shape[-2:]))
        return tensor

    def _dtype(self, name: str, blank: Tensor) -> torch.dtype:
        """In a 16-bit model, transformers keeps some tensors in float32."""
        patterns = self.model._get_dtype_plan(self._weights.context.dtype)
        return torch.float32 if any(re.search(each.replace("*", ".*"), name) for each in patterns) else blank.dtype

    def _is_wide(self, linear: str) -> bool:
        return self._dtype(f"{linear}.weight", self.model.get_submodule(linear).weight) != self._weights.context.dtype

    def _count(self, reads: Reads, activations: int) -> None:
        self.reads, self.activations = self.reads + reads, max(self.activations, activations)
