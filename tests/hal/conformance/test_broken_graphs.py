"""Backends whose ops are right and whose graphs are not, and the case that catches each."""

from dataclasses import replace

import pytest

import hal
from examples.acme.hal_acme import Acme, AcmeOps, AcmeRecording
from tests.support.kit import failures


class ReplayDoesNothing(Acme):
    def record(self, params):
        recording = AcmeRecording()
        recording.replay = lambda: None
        return recording


class ReplaysTwice(Acme):
    def record(self, params):
        recording = AcmeRecording()
        once = recording.replay
        recording.replay = lambda: (once(), once())
        return recording


class RunsPythonAgain(Acme):
    def capture(self, fn, params=None, eager_ops=()):
        return hal.Graph(fn, params or hal.GraphParams())


class NeverCuts(Acme):
    """Its own `capture` makes one recording, whatever the function calls."""

    def capture(self, fn, params=None, eager_ops=()):
        recording = AcmeRecording()
        recording.begin()
        result = fn()
        recording.end()
        return hal.Graph(lambda: (recording.replay(), result)[1], params or hal.GraphParams(), [recording])


class LengthsFrozenAtCapture(Acme):
    """Its attention reads lengths on the host, and it does not say so."""

    capabilities = replace(Acme.capabilities, uncapturable=frozenset())


class DraftLengthsNotAdvanced(Acme):
    def __init__(self):
        class Ops(AcmeOps):
            def attention(self, queries, cache, batch, *rest):
                first_pass = replace(batch, mirror_offset=min(batch.mirror_offset, batch.width))
                return super().attention(queries, cache, first_pass, *rest)

        self.ops = Ops()


class GraphsKeyedWithoutType(hal.Backend):
    """Keeps one graph for each shape, so the drafter's and the target's of one shape are the same."""

    def __init__(self):
        self._recordings = {}

    def record(self, params):
        recording, shape = AcmeRecording(), (params.requests, params.tokens_per_request)
        recording.replay = self._recordings.setdefault(shape, recording.replay)
        return recording


class StuckAfterAFailedCapture(Acme):
    capturing = False

    def record(self, params):
        backend = self

        class Recording(AcmeRecording):
            def begin(self):
                if backend.capturing:
                    raise RuntimeError("the stream is already capturing")
                backend.capturing = True
                super().begin()

            def end(self):
                super().end()
                backend.capturing = False

            def close(self):
                stuck = backend.capturing
                super().close()
                backend.capturing = stuck

        return Recording()


class OverlapWithHostLengths(Acme):
    capabilities = replace(Acme.capabilities, overlap=True)


class TemperatureBakedIn(Acme):
    def __init__(self):
        class Ops(AcmeOps):
            def sample(self, logits, state, *rest):
                temperature = state.temperature.new_tensor(state.temperature.tolist())
                return super().sample(logits, replace(state, temperature=temperature), *rest)

        self.ops = Ops()


@pytest.mark.parametrize(
    ("broken", "case", "complaint"),
    [
        (ReplayDoesNothing, "replay/linear", "The replay on new inputs"),
        (ReplaysTwice, "replay/plain-torch", "changes in place"),
        (RunsPythonAgain, "replay/no-python", "ran again"),
        (NeverCuts, "programs/eager", "around a hal.eager function"),
        (ReplayDoesNothing, "programs/graphed", "result for 4 rows"),
        (TemperatureBakedIn, "replay/sample", "The replay on new inputs"),
        (LengthsFrozenAtCapture, "lengths/decode", "target graph's replay at lengths [1, 5]"),
        (DraftLengthsNotAdvanced, "lengths/draft-steps", "draft graph's replay"),
        (GraphsKeyedWithoutType, "interleaved/captured-up-front", "draft graph's replay"),
        (OverlapWithHostLengths, "interleaved/overlapped", "cannot declare `overlap`"),
        (StuckAfterAFailedCapture, "capture/after-error", "already capturing"),
    ],
)
def test_a_wrong_graph_is_caught(broken, case, complaint):
    assert complaint in failures(broken, f"graphs/{case}")[f"graphs/{case}"]
    assert not failures(broken, "ops/attention/verify-padded/float32")
