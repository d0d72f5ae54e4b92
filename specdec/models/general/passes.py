"""A transformers model's forward pass, cut in two so that only some tokens get logits."""

from copy import copy
from typing import Any

import torch
from torch import Tensor

from specdec.models.general.classes import Anatomy


class Passes:
    """It takes `model` over. Both halves are the model's own code, with whatever it does to scale or cap logits."""

    def __init__(self, model: Any, anatomy: Anatomy) -> None:
        self._model, self._trunk = model, model.get_submodule(anatomy.trunk)
        self._given = _Given()
        stand_in = copy(self._trunk)
        stand_in.forward = self._given
        model.set_submodule(anatomy.trunk, stand_in)

    def hidden(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Two of (tokens,) -> (tokens, hidden)."""
        output = self._trunk(input_ids=tokens[:, None], position_ids=positions[:, None], use_cache=False)
        self._given.kind = type(output)
        return output.last_hidden_state.flatten(1).contiguous()

    def logits(self, hidden: Tensor) -> Tensor:
        x = self._given.hidden = hidden[:, None]
        try:
            unread = torch.empty(len(x), 1, dtype=torch.long, device=x.device)
            return self._model(inputs_embeds=x, position_ids=unread, use_cache=False).logits.flatten(1)
        finally:
            self._given.hidden = None


class _Given:
    """In place of the trunk's forward."""

    kind: Any = None  # of the trunk's output
    hidden: Tensor | None = None

    def __call__(self, *_: Any, **__: Any) -> Any:
        return self.kind(last_hidden_state=self.hidden)


def first_tensor(output: Any) -> Tensor:
    """Of a module, which may return more."""
    return output if isinstance(output, Tensor) else output[0]
