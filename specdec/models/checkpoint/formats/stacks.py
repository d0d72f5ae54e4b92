"""Stacks of experts that are stored with their inputs first, as gpt-oss's are in 16 bits."""

from dataclasses import replace

from torch import Tensor

from specdec.models.checkpoint.tensors import Index, Stored

STACKS = (".experts.gate_up_proj", ".experts.down_proj")


def with_outputs_first(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """Each such stack is there as `<stack>.weight` too, laid out as MXFP4's is. A model takes one or the other.

    The bias beside it marks it, since its shape may be square.
    """
    both = dict(tensors)
    for name, stack in tensors.items():
        if name.endswith(STACKS) and f"{name}_bias" in tensors and len(stack.shape) == 3 and not stack.codes:
            both |= {name: replace(stack, optional=True), f"{name}.weight": _transposed(stack)}
    return both


def _transposed(stack: Stored) -> Stored:
    def read(index: Index = (slice(None),) * 3) -> Tensor:
        return stack.part((index[0], index[2], index[1])).mT.contiguous()

    experts, inputs, outputs = stack.shape
    return Stored((experts, outputs, inputs), stack.dtype, read, read, optional=True)
