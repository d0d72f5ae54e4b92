"""A model at its real sizes with stand-ins for its weights, which runs on the host in a moment.

A stand-in matrix is a view of one short vector of noise, and a product with it reads only a few of its rows.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from hal.tracing.tracer import Tracer
from specdec.common import checks
from specdec.models.general import UnsupportedError
from specdec.models.general.classes import Anatomy, construct
from specdec.models.general.uploads import Uploads

aten = torch.ops.aten
_PRODUCTS = {aten.mm.default, aten.addmm.default, aten.bmm.default}  # each has its weight last
_LOOKUPS = {aten.embedding.default, aten.index.Tensor, aten.index_select.default}
_ROWS = 32
_LONGEST_SIDE = 2**24
_MOST_COPIED = 2**26  # elements of a stand-in that any other op may read


class Call(NamedTuple):
    """Of a module."""

    path: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any


class Skeleton:
    def __init__(self, config: Any) -> None:
        self.model = model = construct(config, torch.float32)
        self.anatomy = Anatomy.of(model)
        self.tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
        self.modules: dict[str, Any] = dict(model.named_modules())
        self.paths = {module: path for path, module in self.modules.items()}
        self.layers = [f"{self.anatomy.layers}.{at}" for at in range(len(self.modules[self.anatomy.layers]))]
        self.host_reads: list[tuple[list[str], str]] = []  # in the last run: the running modules, and what was done
        self.borrowed: set[str] = set()  # modules whose weight another module's code reads
        self.counted: dict[str, set[int]] = defaultdict(set)  # the lengths of each module's `arange`s
        self._stack: list[str] = []  # the modules that are running
        self._tracer = Tracer(self._dispatch, self._report)
        self._generator = torch.Generator().manual_seed(0)
        self._owners: dict[int, str] = {}  # by a matrix's storage
        for path, module in self.modules.items():
            for name, blank in list(module.named_parameters(recurse=False)):
                setattr(module, name, nn.Parameter(self._stand_in(path, name, blank), requires_grad=False))
            module.register_forward_pre_hook(lambda *_, path=path: self._stack.append(path))
            module.register_forward_hook(self._leave)

    def noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Its modules may be called only meanwhile."""
        self._stack[:] = [""]
        self.host_reads.clear()
        self._tracer.start()
        try:
            with Uploads(self._report):
                yield
        finally:
            self._tracer.stop()

    @contextmanager
    def watching(self, paths: Any, watcher: Callable[[Call], Any]) -> Iterator[None]:
        """Meanwhile, tell `watcher` of each call of these modules. What it returns, unless None, is their output."""

        def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
            with self._tracer.paused():
                return watcher(Call(self.paths[module], args, kwargs, output))

        with ExitStack() as hooks:
            for path in paths:
                hooks.enter_context(self.modules[path].register_forward_hook(hook, with_kwargs=True))
            yield

    def _report(self, what: str) -> None:
        self.host_reads.append((self._stack[:], what))

    def _leave(self, *_: Any) -> None:
        self._stack.pop()

    def _stand_in(self, path: str, name: str, blank: Tensor) -> Tensor:
        checks.integer(f"The longest side of {path}.{name}", max(blank.shape, default=1), 1, _LONGEST_SIDE)
        if not blank.is_floating_point():
            return torch.zeros_like(blank, device="cpu")
        if blank.ndim < 2:
            return self.noise(*blank.shape) / 4 + (name != "bias")
        matrix = self.noise(sum(blank.shape)).as_strided(blank.shape, (1,) * blank.ndim)
        self._owners[matrix.untyped_storage().data_ptr()] = path
        return matrix

    def _dispatch(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for x in args:
            if isinstance(x, Tensor) and (owner := self._owners.get(x.untyped_storage().data_ptr())) is not None:
                if owner != self._stack[-1]:
                    self.borrowed.add(owner)
                if op in _PRODUCTS and x is args[-1]:
                    return op(*args[:-2], _folded(args[-2]), x[..., :_ROWS, :].contiguous(), **kwargs)
                if x.numel() > _MOST_COPIED and not (op.is_view or op in _LOOKUPS):
                    raise UnsupportedError(f"it uses the weights of {owner} in a way that our ops cannot express")
        result = op(*args, **kwargs)
        if op.overloadpacket is aten.arange:
            self.counted[self._stack[-1]].add(len(result))
        return result


def _folded(x: Tensor) -> Tensor:
    """Every channel counts in one of `_ROWS` sums."""
    size = x.shape[-1]
    if size > _ROWS:
        x = functional.pad(x, (0, -size % _ROWS)).unflatten(-1, (-1, _ROWS)).sum(-2)
    return x / math.sqrt(size)
