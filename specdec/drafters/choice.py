"""What a user asked of speculation, as each method's `drafter_spec` receives it."""

from dataclasses import dataclass
from functools import cached_property

from specdec.config import SpeculativeConfig
from specdec.drafters.source import HeadSource
from specdec.errors import SpecdecError
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.matrices.rounding import DRAFTER_OPTION
from specdec.models.source import ModelSource


@dataclass(frozen=True)
class Choice:
    config: SpeculativeConfig
    target: ModelSource

    @property
    def other_model(self) -> str | None:
        """The drafter's `model`, unless that is the target itself."""
        target = self.target.checkpoint
        same = self.config.model == target.name and self.config.revision in (None, target.revision, target.commit)
        return None if same else self.config.model

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """The drafter's own."""
        if not self.config.model:
            raise SpecdecError("speculative_config needs a drafter's `model`, or `method: ngram`.")
        return Checkpoint(self.config.model, self.config.revision) if self.other_model else self.target.checkpoint

    @cached_property
    def head(self) -> HeadSource:
        return HeadSource(self.checkpoint, self.target.dummy, self.config.quantization)

    def source(self, checkpoint: Checkpoint) -> ModelSource:
        """A decoder's checkpoint to draft from. The target's `quantization` does not apply to it."""
        return ModelSource(checkpoint, self.target.dummy, self.config.quantization, DRAFTER_OPTION)
