"""A decoder's checkpoint, understood but not loaded."""

import logging
from collections.abc import Callable, Mapping
from functools import cached_property

from specdec.config import EngineConfig
from specdec.errors import SpecdecError
from specdec.models import names
from specdec.models.checkpoint import overrides
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.checkpoint.formats import read_format
from specdec.models.checkpoint.tensors import Stored
from specdec.models.checkpoint.tokenizer import Tokenizer
from specdec.models.context import BuildContext
from specdec.models.families import read_family
from specdec.models.matrices.rounding import QuantizationOption
from specdec.models.protocol import Model
from specdec.models.vision.preprocessing import Preprocessor
from specdec.models.vision.tower import Tower
from specdec.models.weights import Weights

log = logging.getLogger(__name__)


class ModelSource:
    def __init__(
        self,
        checkpoint: Checkpoint,
        dummy: bool = False,
        quantization: str | None = None,
        option: str = "quantization",
        model_impl: str = "auto",
    ) -> None:
        """`option` is the one that gave `quantization`, for messages."""
        self.checkpoint = checkpoint
        self.dummy = dummy
        self.format = read_format(checkpoint)
        self._quantization = QuantizationOption(self.format, quantization, option)
        self.family = read_family(checkpoint.name, self.format.config, model_impl)
        self.arch = self.family.arch

    @classmethod
    def open(cls, config: EngineConfig) -> "ModelSource":
        """The target that `config` names, with what it puts in place of the checkpoint's own."""
        checkpoint = Checkpoint(config.model, config.revision)
        checkpoint.config = overrides.model_config(checkpoint.config, config.hf_overrides or {})
        checkpoint.generation_config = overrides.generation_config(
            checkpoint, config.generation_config, config.override_generation_config or {}
        )
        source = cls(checkpoint, config.load_format == "dummy", config.quantization, model_impl=config.model_impl)
        if config.tokenizer not in (None, config.model) or config.tokenizer_revision:
            name = config.tokenizer or config.model
            source.tokenizer = overrides.other_tokenizer(name, config.tokenizer_revision, source.arch.vocabulary)
        if config.chat_template:
            overrides.set_chat_template(source.tokenizer, config.chat_template)
        if config.language_model_only:
            source.family.vision = None
        return source

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer.find(self.checkpoint)

    @cached_property
    def preprocessor(self) -> Preprocessor:
        if self.family.vision is None:
            raise SpecdecError(f"{self.checkpoint.name} is a text model, so it takes no images.")
        return Preprocessor(self.checkpoint, self.family.vision)

    @property
    def model_impl(self) -> str:
        return "transformers" if self.family.why_general else "native"

    @property
    def eos_token_ids(self) -> frozenset[int]:
        ends = {*self.checkpoint.eos_token_ids, self.tokenizer.eos_token_id if self.tokenizer else None}
        return frozenset(token for token in ends if token is not None and 0 <= token < self.arch.vocabulary)

    def tensors(self, wanted: Callable[[str], bool] = lambda name: True) -> dict[str, Stored]:
        """Those of the checkpoint, by their standard names. With dummy weights there are none."""
        if self.dummy:
            return {}
        tensors = names.standardised(self.checkpoint.name, self._stored, self.arch.tied, self.family.renamed)
        return {name: tensor for name, tensor in tensors.items() if wanted(name)}

    def weights(self, context: BuildContext, wanted: Callable[[str], bool] = lambda name: True) -> Weights:
        return self._weights(context, self.tensors(wanted))

    def build(self, context: BuildContext) -> Model:
        others = (mtp.prefix, *mtp.spare) if (mtp := self.family.mtp) else ()
        return self.family.build(self._weights(context, names.of_decoder(self.tensors(), others)))

    def build_tower(self, context: BuildContext) -> Tower | None:
        """A vision model that was saved without its tower is a text model from here on."""
        if (vision := self.family.vision) is None:
            return None
        if (tensors := self.tensors(lambda name: name.startswith(names.TOWER))) or self.dummy:
            return Tower(self._weights(context, tensors), vision)
        log.warning("%s holds no vision tower, so it takes no images.", self.checkpoint.name)
        self.family.vision = None
        return None

    @cached_property
    def _stored(self) -> Mapping[str, Stored]:
        return self.family.converted(self.format.tensors())

    def _weights(self, context: BuildContext, tensors: dict[str, Stored]) -> Weights:
        arch, stored = self.arch, None if self.dummy else tensors
        rounding = self._quantization.rounding(stored, self.family.listed_as)
        return Weights(self.checkpoint.name, stored, context, arch.init_std, arch.norm_offset, rounding)
