"""An imaginary device, played by the CPU. It has graphs, and an attention kernel that they cannot hold."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import hal


class AcmeOps(hal.Ops):
    """One kernel of its own. The others stay hal's reference versions."""

    def attention(
        self, queries: Tensor, cache: hal.KVCache, batch: hal.Batch, scale: float, window: int | None = None
    ) -> Tensor:
        # The shapes follow the lengths, and a graph would freeze them.
        outputs = []
        for own, blocks, length in zip(
            queries.split(batch.width), batch.block_table, batch.host_lengths(), strict=True
        ):
            used = blocks[: -(-length // cache.keys.shape[1])]
            keys, values = (pages[used].flatten(0, 1)[:length].transpose(0, 1) for pages in (cache.keys, cache.values))
            behind = torch.arange(length - batch.width, length)[:, None] - torch.arange(length)
            visible = (behind >= 0) & (behind < (window or length))
            heads = functional.scaled_dot_product_attention(
                own.transpose(0, 1), keys, values, visible, scale=scale, enable_gqa=True
            )
            outputs.append(heads.transpose(0, 1).flatten(1))
        return torch.cat(outputs)


class Tape(TorchDispatchMode):
    """Stands in for a driver's graph: it notes each torch call, and plays the calls back over the same tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Callable[..., Any], Any, Any, list[Tensor]]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if _tensors(args) and isinstance(result, bool | int | float):
            raise hal.CaptureError(f"{func} reads a tensor on the host, which a graph cannot do.")
        self.calls.append((func, args, kwargs or {}, _tensors(result)))
        return result

    @torch.inference_mode()
    def play(self) -> None:
        for func, args, kwargs, results in self.calls:
            for fixed, fresh in zip(results, _tensors(func(*args, **kwargs)), strict=True):
                if fixed.data_ptr() != fresh.data_ptr():  # Views and writes in place are already there.
                    fixed.copy_(fresh)


def _tensors(result: Any) -> list[Tensor]:
    return [each for each in (result if isinstance(result, tuple | list) else [result]) if isinstance(each, Tensor)]


class AcmeRecording(hal.Recording):
    def __init__(self) -> None:
        self._tape = Tape()
        self._open = False

    def begin(self) -> None:
        self._tape.__enter__()
        self._open = True

    def end(self) -> None:
        self._open = False
        self._tape.__exit__(None, None, None)

    def replay(self) -> None:
        self._tape.play()

    def close(self) -> None:
        if self._open:
            self.end()
        self._tape.calls.clear()


class Acme(hal.Backend):
    device = torch.device("cpu")
    capabilities = hal.Capabilities(
        dtypes=(torch.float32, torch.bfloat16), uncapturable=frozenset({"attention"}), lazy_capture=True
    )

    def __init__(self) -> None:
        self.ops = AcmeOps()

    def settle(self, workload: hal.Workload) -> hal.Workload:
        for _, _, head_size in workload.attention_shapes:
            if head_size > 256:
                raise hal.HalError(f"Acme's heads end at size 256, not {head_size}. Choose another model or backend.")
        return workload

    def record(self, params: hal.GraphParams) -> hal.Recording:
        return AcmeRecording()


@hal.hookimpl
def hal_backends() -> list[hal.BackendInfo]:
    # The priority is below the CPU backend's, so that `auto` never picks this one.
    return [hal.BackendInfo(name="acme", api_version=1, priority=-100, probe=lambda: None, create=Acme)]
