"""A decoder's checkpoint, understood but not loaded."""

from functools import cached_property

from specdec.models.checkpoint import Checkpoint
from specdec.models.decoder import Decoder
from specdec.models.families import read_family
from specdec.models.tokenizer import Tokenizer
from specdec.models.weights import Site, Weights, stored_tensors


class ModelSource:
    def __init__(self, checkpoint: Checkpoint, dummy: bool = False) -> None:
        self.checkpoint = checkpoint
        self.dummy = dummy
        self.family = read_family(checkpoint.name, checkpoint.config)
        self.shape = self.family.shape

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer.find(self.checkpoint)

    @property
    def eos_token_ids(self) -> frozenset[int]:
        ends = {*self.checkpoint.eos_token_ids, self.tokenizer.eos_token_id if self.tokenizer else None}
        return frozenset(token for token in ends if token is not None and 0 <= token < self.shape.vocabulary)

    def weights(self, site: Site) -> Weights:
        stored = None if self.dummy else stored_tensors(self.checkpoint)
        return Weights(self.checkpoint.name, stored, site, self.shape.init_std)

    def build(self, site: Site) -> Decoder:
        return self.family.build(self.weights(site))
