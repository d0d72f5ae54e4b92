"""A decoder's checkpoint, understood but not loaded."""

from collections.abc import Callable
from functools import cached_property

from specdec.config import EngineConfig
from specdec.errors import SpecdecError
from specdec.models.checkpoint import fp8
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.checkpoint.tensors import stored_tensors
from specdec.models.checkpoint.tokenizer import Tokenizer
from specdec.models.context import BuildContext
from specdec.models.families import read_family
from specdec.models.protocol import Model
from specdec.models.vision.preprocessing import Preprocessor
from specdec.models.vision.tower import PREFIXES, Tower
from specdec.models.weights import Weights


class ModelSource:
    def __init__(self, checkpoint: Checkpoint, dummy: bool = False) -> None:
        self.checkpoint = checkpoint
        self.dummy = dummy
        self.fp8_block, config = fp8.read_config(checkpoint.name, checkpoint.config)
        self.family = read_family(checkpoint.name, config)
        self.arch = self.family.arch

    @classmethod
    def open(cls, config: EngineConfig) -> "ModelSource":
        """The target that `config` names."""
        return cls(Checkpoint(config.model), config.load_format == "dummy")

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer.find(self.checkpoint)

    @cached_property
    def preprocessor(self) -> Preprocessor:
        if self.family.vision is None:
            raise SpecdecError(f"{self.checkpoint.name} is a text model, so it takes no images.")
        return Preprocessor(self.checkpoint, self.family.vision)

    @property
    def eos_token_ids(self) -> frozenset[int]:
        ends = {*self.checkpoint.eos_token_ids, self.tokenizer.eos_token_id if self.tokenizer else None}
        return frozenset(token for token in ends if token is not None and 0 <= token < self.arch.vocabulary)

    def weights(self, context: BuildContext, wanted: Callable[[str], bool] = lambda name: True) -> Weights:
        stored = None if self.dummy else {n: t for n, t in stored_tensors(self.checkpoint).items() if wanted(n)}
        if stored and self.fp8_block:
            stored = fp8.expanded(self.checkpoint.name, stored, self.fp8_block)
        return Weights(self.checkpoint.name, stored, context, self.arch.init_std, self.arch.norm_offset)

    def build(self, context: BuildContext) -> Model:
        """A text model that was cut from a vision model may still hold the tower's tensors."""
        mtp = self.family.mtp
        others = (*PREFIXES, *((mtp.prefix, *mtp.spare) if mtp else ()))
        return self.family.build(self.weights(context, lambda name: not name.startswith(others)))

    def build_tower(self, context: BuildContext) -> Tower | None:
        vision = self.family.vision
        return Tower(self.weights(context, lambda name: name.startswith(PREFIXES)), vision) if vision else None
