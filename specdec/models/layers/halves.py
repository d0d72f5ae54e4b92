"""Layers that are only a mixer, or only an MLP."""

from torch import Tensor

from specdec.models.caches import CacheSpec
from specdec.models.layers.layer import Layer, Mixer
from specdec.models.layers.residual import Residual, Sublayer
from specdec.models.layers.rotary import Rotation
from specdec.models.reads import Reads
from specdec.state.batch import ForwardBatch


class _Absent(Mixer):
    """The other half, to whatever sums a layer's reads and caches."""

    cache_spec, reads, activations = CacheSpec(), Reads(), 0

    def __call__(self, x: Tensor, rotary: Rotation, batch: ForwardBatch, residual: Tensor | None) -> Tensor:
        return x.new_zeros(x.shape) if residual is None else residual


class MixerLayer(Layer):
    def __init__(self, mixer: Mixer) -> None:
        super().__init__(mixer, _Absent())

    def __call__(self, stream: Residual, rotary: Rotation, batch: ForwardBatch, x: Tensor | None = None) -> None:
        stream.add(self.mixer, rotary, batch, x=x)


class MlpLayer(Layer):
    def __init__(self, mlp: Sublayer) -> None:
        super().__init__(_Absent(), mlp)

    def __call__(self, stream: Residual, rotary: Rotation, batch: ForwardBatch, x: Tensor | None = None) -> None:
        stream.add(self.mlp)
