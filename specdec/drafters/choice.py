"""What a user asked of speculation, as each method's `drafter_spec` receives it."""

from dataclasses import dataclass
from functools import cached_property

from specdec.config import SpeculativeConfig
from specdec.drafters.source import HeadSource
from specdec.errors import SpecdecError
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.source import ModelSource


@dataclass(frozen=True)
class Choice:
    config: SpeculativeConfig
    target: ModelSource

    @property
    def other_model(self) -> str | None:
        """The drafter's `model`, unless that is the target itself."""
        return None if self.config.model == self.target.checkpoint.name else self.config.model

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """The drafter's own."""
        if not self.config.model:
            raise SpecdecError("speculative_config needs a drafter's `model`, or `method: ngram`.")
        return Checkpoint(self.config.model)

    @cached_property
    def head(self) -> HeadSource:
        return HeadSource(self.checkpoint, self.target.dummy)
