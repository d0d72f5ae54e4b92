"""What the safetensors formats share: an entry in the config, and modules whose tensors are gathered into one."""

import re
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any, TypeVar

from specdec.common import checks
from specdec.errors import SpecdecError
from specdec.models.checkpoint.codes import Scheme
from specdec.models.checkpoint.files import Checkpoint
from specdec.models.checkpoint.formats.base import Format
from specdec.models.checkpoint.formats.parts import Blocks, Parts
from specdec.models.checkpoint.formats.patterns import Modules
from specdec.models.checkpoint.tensors import Stored, stored_tensors

T = TypeVar("T")

_CONFIG_KEYS = ("quantization_config", "compression_config")  # the second is compressed-tensors' old name
MAX_ENTRIES = 2**20  # a list may name every expert's projections
MAX_SCHEMES = 64
_MAX_SIZE = 2**24

_CACHE_SCALE = re.compile(
    r"(.*\.(?:self_attn|mixer))\.(?:(?:attn\.|[kv]_proj\.)?(k|v|kv)_scale|([kv])_proj\.output_scale)"
)
# They serve to round activations, or a cache, in ways that we do not.
_UNUSED = re.compile(
    r"(\.(input|output|[qkv]|prob|prob_output)_(scale|zero_point|global_scale)|[._](activation|input)_scale"
    r"|_proj\.([kv]_bias|kv_cache_(scale|offset))|\.fa_[qkv]\.(scale|offset))$"
)


class Quantized(Format):
    """A subclass reads its `settings`, and says how to gather a weight."""

    dtype = "bfloat16"  # where the config names no 16-bit one
    fp8_cache = True  # whether the scales of a cache, if there are any, were made for FP8

    def __init__(self, checkpoint: Checkpoint, settings: dict[str, Any]) -> None:
        super().__init__(checkpoint)
        self.settings = settings
        self.ignored: list[str] = []
        try:
            self._read_settings()
        except SpecdecError as error:
            raise SpecdecError(f"{checkpoint.name} uses unsupported quantization ({self.names[0]}): {error}") from None

    @property
    def config(self) -> dict[str, Any]:
        config = self.checkpoint.config
        inner = {"text_config": text} if isinstance(text := config.get("text_config"), dict) else {}
        dtype = self._dtype([each.get(key) for each in (config, *inner.values()) for key in ("dtype", "torch_dtype")])

        def plain(part: dict[str, Any]) -> dict[str, Any]:
            return {key: each for key, each in part.items() if key not in (*_CONFIG_KEYS, "torch_dtype")}

        return plain(config) | {key: plain(each) | {"dtype": dtype} for key, each in inner.items()} | {"dtype": dtype}

    def tensors(self) -> dict[str, Stored]:
        return dict(self._tensors)

    def dummy_scheme(self, module: str) -> Scheme | None:
        return None if module in self._ignored else self._dummy_scheme(module)

    def _read_settings(self) -> None:
        raise NotImplementedError

    def _gather(self, name: str, tensor: Stored, stored: dict[str, Stored]) -> None:
        """If `tensor` holds codes, replace it and its scales in `stored` with one weight."""
        raise NotImplementedError

    def _dummy_scheme(self, module: str) -> Scheme | None:
        raise NotImplementedError

    def _dtype(self, stated: list[Any]) -> str:
        return next((each for each in stated if each in ("float16", "bfloat16")), self.dtype)

    def _parts(self, stored: dict[str, Stored], stem: str) -> Parts:
        return Parts(self.checkpoint.name, stored, stem)

    @cached_property
    def _ignored(self) -> Modules:
        return Modules(self.ignored)

    @cached_property
    def _tensors(self) -> dict[str, Stored]:
        stored = stored_tensors(self.checkpoint)
        for name, tensor in list(stored.items()):
            # The scales of a weight that is not wanted may be in a shard that is not there.
            if name in stored and self.checkpoint.wanted(name):
                self._gather(name, tensor, stored)
        tensors: dict[str, Stored] = {}
        for name, tensor in stored.items():
            if cache := _CACHE_SCALE.fullmatch(name):
                tensors |= {f"{cache[1]}.{side}_scale": tensor for side in cache[2] or cache[3] if self.fp8_cache}
            elif not _UNUSED.search(name):
                tensors[name] = tensor
        return tensors


def optional(settings: dict[str, Any], key: str, check: Callable[[str, Any], T], default: T) -> T:
    """Writers spell an absent setting as null too."""
    return default if settings.get(key) is None else check(key, settings[key])


def section(settings: dict[str, Any], key: str) -> dict[str, Any]:
    return {} if settings.get(key) is None else checks.mapping(key, settings[key])


def one_of(name: str, value: Any, choices: Collection[T]) -> T:
    """Names may be in any letter case."""
    for choice in choices:
        if type(value) is type(choice) and str(value).lower() == str(choice).lower():
            return choice
    raise checks.refuse(name, " or ".join(map(str, choices)), value)


def module_names(settings: dict[str, Any], *keys: str) -> list[str]:
    """All that are listed under any of `keys`."""
    lists = {key: checks.sequence(key, settings[key], MAX_ENTRIES) for key in keys if settings.get(key) is not None}
    return [checks.text(f"An entry of {key}", entry) for key, entries in lists.items() for entry in entries]


def group_size(name: str, value: Any) -> int | None:
    """-1 is a whole row."""
    return None if isinstance(value, int) and value == -1 else checks.integer(name, value, 1, _MAX_SIZE)


def block_size(name: str, value: Any) -> Blocks:
    if not isinstance(value, list) or len(value) != 2:
        raise checks.refuse(name, "two sizes, such as [128, 128]", value)
    return Blocks(*(checks.integer(name, size, 1, _MAX_SIZE) for size in value))


def distinct(schemes: Collection[T]) -> list[T]:
    """Every weight is tried against each, so they are limited."""
    if len(found := list(dict.fromkeys(schemes))) > MAX_SCHEMES:
        raise SpecdecError(f"it has {len(found)} different schemes; the limit is {MAX_SCHEMES}.")
    return found
