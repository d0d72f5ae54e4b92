"""A reader for each way of storing quantized weights."""

from specdec.models.checkpoint.files import Checkpoint
from specdec.models.checkpoint.formats.base import Format


def read_format(checkpoint: Checkpoint) -> Format:
    if checkpoint.gguf:
        from specdec.models.checkpoint.formats.gguf import Gguf

        return Gguf(checkpoint)
    return Format(checkpoint)
