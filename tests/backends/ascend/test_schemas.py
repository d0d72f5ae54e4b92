"""The emulator against the real wheel. What the backend may call in the one, it may call in the other."""

import ast
import inspect

import pytest
import torch

from tests.support.npu import DeviceError, kernels, runtime, wheel

pytestmark = pytest.mark.skipif(not wheel.load(), reason="needs the torch-npu wheel, which ci/ascend-schemas downloads")


def parameters(function):
    return [each for name, each in inspect.signature(function).parameters.items() if name not in ("self", "cls")]


@pytest.mark.parametrize("name", kernels.KERNELS)
def test_an_emulated_op_has_the_real_names_order_and_defaults(name):
    real = {each.name: each for each in wheel.load().schema(name).arguments}
    ours = parameters(kernels.KERNELS[name])[1:]
    if ours[-1].kind is inspect.Parameter.VAR_KEYWORD:
        version = kernels.attention.V2 if "_v2" in name else kernels.attention.NAME
        ours[-1:] = parameters(kernels.attention.CHECKS[version])[4:]
    positional = [each.name for each in ours if each.kind is not each.KEYWORD_ONLY]
    assert positional == [key for key, each in real.items() if not each.kwarg_only][: len(positional)]
    defaults = {key: each.default_value for key, each in real.items() if each.has_default_value()}
    assert {each.name for each in ours if each.default is each.empty} == real.keys() - defaults.keys()
    assert {each.name: each.default for each in ours if each.default is not each.empty}.items() <= defaults.items()


def emulated_api():
    for owner in (runtime.Functions, *runtime.CLASSES):
        prefix = "" if owner is runtime.Functions else f"{owner.__name__}."
        for name, function in vars(owner).items():
            if not name.startswith("_"):
                yield pytest.param(prefix + name, function, id=prefix + name)
        if prefix:
            yield pytest.param(f"{prefix}__new__", owner.__init__, id=owner.__name__)


@pytest.fixture(scope="module")
def signatures():
    return wheel.load().signatures()


@pytest.mark.parametrize(("name", "function"), list(emulated_api()))
def test_an_emulated_function_has_the_real_signature(signatures, name, function):
    real, ours = signatures[name], parameters(function)
    assert [each.name for each in ours] == [each.arg for each in real.args if each.arg not in ("self", "cls")]
    defaults = [each.default for each in ours if each.default is not each.empty]
    assert defaults == [ast.literal_eval(each) for each in real.defaults]


@pytest.mark.parametrize(
    ("member", "text"),
    [
        ("lib/libtorch_npu.so", b"\0_weak_ref_tensor\0"),
        ("lib/libtorch_npu.so", b"\0abort_hccl_comm\0"),
        ("npu/utils.py", b'def get_cann_version(module="CANN")'),
    ],
)
def test_a_name_with_no_schema_is_in_the_wheel(member, text):
    assert text in wheel.load().read(member)


@pytest.mark.parametrize("keywords", [{"eps": 1e-5}, {"epsilon": "small"}], ids=["name", "type"])
def test_a_call_that_does_not_fit_the_schema_fails(backend, keywords):
    import torch_npu

    x = torch.ones(2, 64, device=backend.device)
    with pytest.raises(DeviceError, match="does not fit torch-npu's schema"):
        torch_npu.npu_rms_norm(x, x[0], **keywords)
