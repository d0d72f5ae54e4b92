"""Negotiation, with made-up features: `gain` is a new argument of attention, and `shift` a new field of a norm."""

import dataclasses
import functools
from contextlib import closing

import pytest
import torch

import hal
from examples.acme.hal_acme import Acme, AcmeOps
from hal.conformance import Case, Status
from hal.conformance.calls import Watcher
from hal.conformance.rig import REFERENCE, Rig, widened
from hal.ops.features import FEATURES, LAYOUTS, OPS, OPT_IN
from tests.support.npu import emulated


@dataclasses.dataclass(frozen=True)
class Shifted(hal.Norm):
    shift: float = 0


@pytest.fixture(autouse=True)
def _made_up_features(monkeypatch):
    plain_attention, plain_norm = hal.Ops.attention, hal.Ops.rms_norm

    def attention(self, queries, cache, batch, scale, window=None, *, gain=1, **mask):
        return plain_attention(self, queries, cache, batch, scale, window, **mask) * gain

    def rms_norm(self, x, norm):
        return plain_norm(self, x, norm) + getattr(norm, "shift", 0)

    monkeypatch.setattr(hal.Ops, "attention", attention)
    monkeypatch.setattr(hal.Ops, "rms_norm", rms_norm)
    monkeypatch.setitem(FEATURES, "gain", ("attention",))
    monkeypatch.setitem(FEATURES, "shift", ("pack", "linear", "rms_norm"))


class OldOps(hal.Ops):
    """Version-1 signatures, with its own layouts: weights are transposed, and cached values negated."""

    def pack(self, layer):
        return dataclasses.replace(layer, weight=layer.weight.T.contiguous())

    def linear(self, x, layer, residual=None):
        return super().linear(x, dataclasses.replace(layer, weight=layer.weight.T), residual)

    def rms_norm(self, x, norm):
        return super().rms_norm(x, hal.Norm(norm.weight, norm.eps))

    def rope_cache(self, qkv, rotary, cache, batch, norms=None):
        edge = qkv.shape[1] - cache.values[0, 0].numel()
        return super().rope_cache(torch.cat([qkv[:, :edge], -qkv[:, edge:]], 1), rotary, cache, batch, norms)

    def attention(self, queries, cache, batch, scale, window=None):
        return -super().attention(queries, cache, batch, scale, window)


class NewOps(OldOps):
    @hal.supports("gain")
    def attention(self, queries, cache, batch, scale, window=None, *, gain=1):
        return super().attention(queries, cache, batch, scale, window) * gain


def having(ops, backend=None):
    backend = backend or hal.Backend()
    backend.ops = ops
    return backend


class Layer:
    """A projection and attention over one request of two tokens, using the given features."""

    def __init__(self, ops, features, device="cpu", dtype=torch.float32):
        generator = torch.Generator().manual_seed(0)
        self.ops, self.keywords = ops, {"gain": 3} if "gain" in features else {}
        weight, ones = (
            (torch.randn(256, 32, generator=generator) / 6).to(device, dtype),
            torch.ones(32).to(device, dtype),
        )
        self.qkv = ops.pack(hal.Linear(weight, norm=Shifted(ones, 1e-5, 0.5 if "shift" in features else 0)))
        self.cache = ops.new_cache((2, 128, 1, 64), dtype, device)
        self.x, self.rotary = torch.zeros(2, 32).to(device, dtype), torch.zeros(2, 0).to(device)
        self.out = torch.zeros(2, 128).to(device, dtype)
        where = torch.tensor([[1]]).int(), torch.tensor([2]).int(), torch.tensor([128, 129])
        self.batch = hal.Batch(2, *(each.to(device) for each in where), mirror=torch.tensor([2]))

    def step(self, requests=1, width=2):
        queries = self.ops.rope_cache(self.ops.linear(self.x, self.qkv), self.rotary, self.cache, self.batch)
        self.out.copy_(self.ops.attention(queries, self.cache, self.batch, 1 / 8, **self.keywords))


def check_layer(backend, features, eager_ops=(), dtype=torch.float32):
    """The negotiated ops give the reference's answer, eagerly and in replays."""
    own = backend.ops
    before = dict(vars(own))
    ops, granted = backend.negotiate_ops(features)
    layer, expected = Layer(ops, features, backend.device, dtype), Layer(hal.Ops(), features)
    with closing(hal.GraphRegistry(backend, eager_ops, ops=ops)) as registry:
        registry.register("layer", layer.step, [(1, 2)])
        for seed, requests in enumerate([0, 1, 1]):  # 0 has no graph
            layer.x.copy_(expected.x.normal_(generator=torch.Generator().manual_seed(seed)))
            registry.run("layer", requests, 2)
            expected.step()
            tolerance = 1e-4 if dtype == torch.float32 else 3e-2
            torch.testing.assert_close(layer.out.cpu().float(), expected.out, atol=tolerance, rtol=tolerance)
    assert (granted, backend.ops, vars(own)) == (set(features), own, before)


BACKENDS = {
    "old plugin": lambda: having(OldOps(), Acme()),
    "old plugin on the recorder": lambda: having(OldOps(), hal.load_backend("cpu")),
    "old plugin under the sanitizer": lambda: having(OldOps(), hal.load_backend("cpu", sanitize=True)),
    "new plugin": lambda: having(NewOps(), hal.load_backend("cpu")),
}


@pytest.mark.parametrize("eager_ops", [[], ["attention", "rms_norm"]], ids=["whole", "piecewise"])
@pytest.mark.parametrize("features", [["gain"], ["shift"], ["gain", "shift"]], ids="+".join)
class TestFallingBackGivesTheRightAnswer:
    @pytest.mark.parametrize("name", BACKENDS)
    def test_on_plugins(self, name, features, eager_ops):
        check_layer(BACKENDS[name](), features, eager_ops)

    def test_on_the_backend_under_test(self, backend_name, features, eager_ops):
        check_layer(hal.load_backend(backend_name), features, eager_ops)

    def test_on_the_ascend_emulator(self, features, eager_ops):
        with emulated():
            check_layer(hal.load_backend("ascend"), features, eager_ops, torch.float16)


@pytest.mark.parametrize(("eager_ops", "pieces"), [([], 2), (["linear"], 3), (["rope_cache", "rms_norm"], 4)])
def test_graphs_are_cut_at_replaced_and_kept_ops_alike(eager_ops, pieces):
    recordings = []

    class Counting(Acme):  # Its attention is uncapturable.
        def record(self, params):
            recordings.append(super().record(params))
            return recordings[-1]

    check_layer(having(OldOps(), Counting()), ["gain"], eager_ops)
    assert len(recordings) == pieces


def test_one_line_names_the_features_and_the_ops(caplog):
    having(OldOps()).negotiate_ops(["gain", "shift"])
    assert caplog.messages == [
        "Backend 'unregistered' does not support 'gain' in attention; 'shift' in pack, linear, rms_norm, so these ops "
        "run on hal's slower reference: attention, linear, pack, rms_norm, rope_cache."
    ]


@pytest.mark.parametrize(("ops", "features"), [(OldOps(), []), (NewOps(), ["gain"]), (hal.Ops(), ["gain", "shift"])])
def test_with_nothing_lacking_the_ops_are_the_backends_own(ops, features, caplog):
    assert having(ops).negotiate_ops(features) == (ops, set(features))
    assert caplog.messages == []


def test_a_feature_for_speed_is_switched_off_instead():
    old, new = OldOps(), NewOps()
    assert having(old).negotiate_ops(optional=["gain"]) == (old, set())
    assert having(new).negotiate_ops(optional=["gain", "shift"]) == (new, {"gain"})


def test_a_feature_for_speed_is_granted_on_ops_that_fell_back(monkeypatch):
    monkeypatch.setitem(FEATURES, "tree", ("rope_cache", "attention"))
    assert having(OldOps()).negotiate_ops(["gain"], ["tree", "shift"])[1] == {"gain", "tree"}


def test_an_opt_in_feature_needs_a_claim_and_ops_that_did_not_fall_back():
    @hal.supports("prepared_rope")
    def prepare_rope(rotary, batch, dtype):
        return ()

    def granted(kind, required=(), **members):
        ops = kind()
        vars(ops).update(members)
        return having(ops).negotiate_ops(required, OPT_IN)[1] - set(required)

    assert granted(hal.Ops) == set()
    assert granted(hal.Ops, add_rms_norm=lambda x, y: "a released plugin's own helper") == set()
    assert granted(hal.Ops, prepare_rope=prepare_rope) == {"prepared_rope"}
    assert granted(OldOps, prepare_rope=prepare_rope) == set()
    assert granted(OldOps, ["gain"], prepare_rope=prepare_rope) == set()


def test_a_plugins_own_use_of_a_later_ops_name_is_left_alone():
    class Older(hal.Ops):
        prepare_rope = False
        add_rms_norm = property(lambda self: 3)

        def swiglu(self, x):
            return x * (self.add_rms_norm + self.prepare_rope)

    backend = having(Older(), hal.load_backend("cpu"))
    assert backend.negotiate_ops(optional=OPT_IN)[1] == set()
    fast = hal.graphed(lambda x: backend.ops.swiglu(x), backend=backend, sizes=(2,))
    with Watcher(lambda call: None, lambda: None).watching(backend.ops):
        assert fast(torch.ones(2, 1)).tolist() == [[3], [3]]


class Child(NewOps):
    def attention(self, queries, cache, batch, scale, window=None):
        return super().attention(queries, cache, batch, scale, window)


class WrappingChild(NewOps):
    @functools.wraps(NewOps.attention)
    def attention(self, queries, cache, batch, scale, window=None):
        return super().attention(queries, cache, batch, scale, window)


def patched(kind, attention):
    ops = kind()
    ops.attention = attention
    return ops


@pytest.mark.parametrize(
    ("ops", "claims"),
    [
        (Child(), False),
        (WrappingChild(), False),
        (type("Heir", (NewOps,), {})(), True),
        (patched(NewOps, OldOps().attention), False),
        (patched(hal.Ops, lambda *args: None), False),
        (patched(OldOps, hal.supports("gain")(lambda *args, gain: None)), True),
    ],
    ids=["override", "wrapper", "no override", "instance", "instance of the reference", "marked instance"],
)
def test_a_claim_belongs_to_the_function(ops, claims):
    assert (having(ops).negotiate_ops(["gain"])[0] is ops) == claims


def test_a_claiming_linear_does_not_reach_an_old_norm():
    class Partly(hal.Ops):
        rms_norm = staticmethod(OldOps().rms_norm)

        @hal.supports("shift")
        def linear(self, x, layer, residual=None):
            return super().linear(x, layer, residual)

    check_layer(having(Partly()), ["shift"])


def test_an_unknown_claim_loads_and_is_pointed_out(caplog):
    ops = patched(hal.Ops, hal.supports("gian")(lambda *args: None))
    assert having(ops).negotiate_ops(["gain"])[0] is not ops
    assert "it declares 'gian', which this release does not know" in caplog.text


def test_misuse():
    with pytest.raises(hal.HalError, match="takes names of features"):
        hal.supports(OldOps.attention)
    with pytest.raises(hal.HalError, match=r"Unknown op feature 'gian'\. Did you mean 'gain'"):
        hal.Backend().negotiate_ops(optional=["gian"])


def test_every_op_can_fall_back_and_every_row_names_ops():
    assert {name for name in dir(hal.Ops) if not name.startswith("_")} - {"exact"} == OPS
    assert all(OPS.issuperset(names) for names in (*FEATURES.values(), *LAYOUTS))


class HostReading(hal.Ops):
    def swiglu(self, x):
        return x * max(x.tolist())


class WithExact(OldOps):
    def exact(self):
        return HostReading()


@pytest.mark.parametrize(("sanitize", "eager_ops"), [(False, []), (False, ["swiglu"]), (True, ["swiglu"])])
def test_exact_ops_are_captured_without_staying_on_the_backend(sanitize, eager_ops):
    own = WithExact()
    backend = having(own, hal.load_backend("cpu", sanitize=sanitize))
    ops, _ = backend.negotiate_ops(exact=True)
    registry, x, out = hal.GraphRegistry(backend, eager_ops, ops=ops), torch.ones(2), torch.zeros(2)
    registry.register("good", lambda *shape: out.copy_(ops.swiglu(x + 1)), [(1, 1)])
    registry.register("bad", lambda *shape: x.tolist(), [(1, 1)])
    registry.capture("good", 1, 1)
    with pytest.raises(hal.CaptureError, match="host read"):
        registry.capture("bad", 1, 1)
    x[1] = 2
    registry.run("good", 1, 1)
    assert (out.tolist(), backend.ops) == ([6, 9], own)


def test_exact_mode_never_falls_back():
    class Invariant(OldOps):
        def exact(self):
            return self

    with pytest.raises(hal.HalError, match=r"has no batch-invariant kernels\.$"):
        having(OldOps()).negotiate_ops(exact=True)
    with pytest.raises(hal.HalError, match="no batch-invariant kernels that support 'gain' in attention"):
        having(Invariant()).negotiate_ops(["gain"], exact=True)


def gain_case(rig: Rig):
    pages = hal.KVCache(rig.randn(2, 4, 1, 8), rig.randn(2, 4, 1, 8))
    queries, lengths = rig.randn(1, 2, 8), torch.tensor([3])
    batch = hal.Batch(1, torch.tensor([[1]]), lengths, torch.tensor([6]), lengths)
    actual = rig.ops.attention(queries, rig.cache(pages), batch, 1, gain=2)
    rig.close_to("Attention", actual, REFERENCE.attention(*widened((queries, pages, batch)), 1, gain=2))


class Honest(AcmeOps):
    @hal.supports("gain")
    def attention(self, *args, gain=1):
        return super().attention(*args) * gain


class Ignoring(AcmeOps):
    @hal.supports("gain")
    def attention(self, *args, gain=1):
        return super().attention(*args)


@pytest.mark.parametrize(
    ("kind", "status", "detail"),
    [
        (hal.Ops, Status.PASSED, ""),
        (Honest, Status.PASSED, ""),
        (AcmeOps, Status.UNSUPPORTED, "does not declare 'gain' in attention"),
        (Ignoring, Status.FAILED, "Attention differs"),
    ],
)
def test_the_kit_tells_unsupported_from_failed(kind, status, detail):
    result = Case("ops/attention/gain", gain_case, features=("gain",)).run(lambda: having(kind()))
    assert result.status is status, result.trace
    assert detail in result.detail


def test_an_inherited_lookup_is_not_granted_on_a_subclasss_own_layout():
    class Base(hal.Ops):
        @hal.supports("quantized_rows")
        def quantized_rows(self, index, layer):
            return super().quantized_rows(index, layer)

    class Own(Base):
        def pack(self, layer):
            return hal.Linear(layer.weight.T)

    backend = hal.Backend()
    for ops, granted in ((Base(), {"quantized_rows"}), (Own(), set())):
        backend.ops = ops
        assert backend.negotiate_ops(optional=["quantized_rows"])[1] == granted
