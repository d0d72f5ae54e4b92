"""Training in 16 bits. The CPU stands in for an accelerator by declaring that reads are not free."""

import pytest
import torch
from safetensors.torch import load_file

from specdec import SpecdecError
from specdec.train import arithmetic, distil
from specdec.train.arithmetic import Arithmetic
from specdec.train.chains import Chains
from tests.support.engine import backend_with
from tests.support.training import train


@pytest.mark.parametrize(
    ("capabilities", "answered_in", "expected"),
    [
        ({}, torch.bfloat16, torch.float32),
        ({"free_reads": False}, torch.bfloat16, torch.bfloat16),
        ({"free_reads": False}, torch.float16, torch.float16),
        ({"free_reads": False}, torch.float64, torch.float32),
        ({"free_reads": False, "dtypes": (torch.float32, torch.float16)}, torch.bfloat16, torch.float32),
    ],
)
def test_the_type_follows_the_capabilities(capabilities, answered_in, expected):
    assert Arithmetic.on(backend_with("cpu", **capabilities), answered_in).dtype == expected


def moved(run):
    """The size of the gradients that reached `fc`, which would show a scale that was not divided out."""
    return float(load_file(run / "training/checkpoint.safetensors")["exp_avg_sq.fc"].sum().sqrt())


@pytest.mark.parametrize(
    ("method", "dtype"), [("eagle3", "float16"), pytest.param("dspark", "bfloat16", marks=pytest.mark.slow)]
)
def test_16_bits_learn_what_32_do(tiny, prompts, tmp_path, monkeypatch, method, dtype):
    losses, products, learn, linear = [], set(), distil.Distiller.learn, Chains._linear
    monkeypatch.setattr(distil.Distiller, "learn", lambda *given: losses.append(learn(*given)))
    monkeypatch.setattr(arithmetic, "_FIRST_SCALE", 2.0**20)  # which overflows, and must be lowered
    flags = {"method": method, "data": prompts, "engine": {"dtype": dtype}, "max_tokens": 4, "passes": 40}
    wide = train(tiny, tmp_path / "wide", **flags)

    def watched(*given):
        product = linear(*given)
        if product.requires_grad:
            products.add(product.dtype)
        return product

    monkeypatch.setattr(Chains, "_linear", watched)
    narrow = train(tiny, tmp_path / "narrow", backend_with("cpu", free_reads=False), **flags)
    steps = wide["training_steps"]
    assert (wide["dtype"], narrow["dtype"], products) == ("float32", dtype, {getattr(torch, dtype)})
    assert sum(losses[steps:]) == pytest.approx(sum(losses[:steps]), rel=0.05)  # a near-tie may end a chain sooner
    assert moved(tmp_path / "narrow") == pytest.approx(moved(tmp_path / "wide"), rel=0.5)
    stored = load_file(tmp_path / "narrow/training/checkpoint.safetensors")
    assert {tensor.dtype for name, tensor in stored.items() if not name.startswith("fixed")} == {torch.float32}


def test_a_loss_that_no_scale_mends_is_refused(tiny, prompts, tmp_path, monkeypatch):
    monkeypatch.setattr(distil.Loss, "forward", lambda self, *_: sum(each.sum() for each in self.parameters()) / 0)
    with pytest.raises(SpecdecError, match="not finite at step 1"):
        train(tiny, tmp_path / "head", backend_with("cpu", free_reads=False), {"dtype": "float16"}, data=prompts)
