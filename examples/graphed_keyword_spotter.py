"""A small audio classifier, replayed from graphs on any backend.

python examples/graphed_keyword_spotter.py [BACKEND]
"""

import sys
from collections import Counter

import torch
from torch import Tensor, nn

import hal

WORDS = ("yes", "no", "stop", "go")
SAMPLES = 400


class Spotter(nn.Module):
    """Clips of (batch, samples) -> each word's probability. The weights are random."""

    def __init__(self) -> None:
        super().__init__()
        self.frames = nn.Sequential(nn.Linear(40, 32), nn.GELU(), nn.LayerNorm(32))
        self.head = nn.Linear(32, len(WORDS))

    def forward(self, clips: Tensor) -> Tensor:
        features = self.frames(self.normalise(clips).unflatten(1, (-1, 40)))
        return self.head(features.mean(1)).softmax(-1)

    @hal.eager  # It branches on a tensor's value, so it runs between the pieces of the graph.
    def normalise(self, clips: Tensor) -> Tensor:
        peaks = clips.abs().amax(1, keepdim=True)
        if not peaks.isfinite().all():
            raise ValueError("A clip has samples that are not finite.")
        return clips / peaks.clamp(min=1e-3)


def main(backend_name: str = "auto") -> None:
    torch.manual_seed(0)
    backend = hal.load_backend(backend_name)
    spotter = Spotter().eval().requires_grad_(False).to(backend.device)
    heard: Counter[str] = Counter()
    with hal.graphed(spotter, backend=backend, sizes=(1, 2, 4, 8)) as fast:
        for count in (1, 3, 8, 5, 3, 12):  # 3 and 5 are padded, and 12 runs eagerly
            clips = torch.randn(count, SAMPLES).to(backend.device)
            probabilities = fast(clips).cpu()
            torch.testing.assert_close(probabilities, spotter(clips).cpu())
            heard.update(WORDS[best] for best in probabilities.argmax(1).tolist())
    print(f"{heard.total()} clips on {backend.name}, each as the plain module has it: {dict(heard)}")
    backend.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
