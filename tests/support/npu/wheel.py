"""What the real torch-npu wheel declares, read from the archive that `ci/ascend-schemas` downloads."""

import ast
import re
import zipfile
from functools import cache
from pathlib import Path
from typing import Any

import torch

from tests.support.npu.errors import DeviceError, require

FOLDER = Path(__file__).parents[3] / ".torch_npu_cache"
_PYTHON_API = ("__init__", "utils", "memory", "streams", "graphs")


class Wheel:
    def __init__(self, path: Path) -> None:
        self._path = path
        # The binary holds the schemas that are registered; the wheel's yaml differs from it in argument names.
        self._binary = self.read("lib/libtorch_npu.so")
        self._schemas: dict[str, torch.FunctionSchema] = {}

    def read(self, member: str) -> bytes:
        with zipfile.ZipFile(self._path) as archive:
            return archive.read(f"torch_npu/{member}")

    def schema(self, name: str) -> torch.FunctionSchema:
        if name not in self._schemas:
            found = re.search(rb"\0(%b\(Tensor[^\0]*\) -> [^\0]*)" % re.escape(name).encode(), self._binary)
            require(found, f"torch-npu has no op {name}.")
            self._schemas[name] = torch._C.parse_schema(found[1].decode())
        return self._schemas[name]

    def check_call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Bind the arguments as torch's dispatcher would."""
        schema = self.schema(name)
        try:
            torch._C._check_schema_allow_fake_script_object(schema, *args, **kwargs)
        except RuntimeError as error:
            raise DeviceError(f"The call does not fit torch-npu's schema: {error}") from error

    def signatures(self) -> dict[str, ast.arguments]:
        """The functions of `torch.npu`, and the methods of its classes as `Class.method`."""
        found = {}
        for module in _PYTHON_API:
            for node in ast.parse(self.read(f"npu/{module}.py")).body:
                prefix, members = (f"{node.name}.", node.body) if isinstance(node, ast.ClassDef) else ("", [node])
                found |= {prefix + each.name: each.args for each in members if isinstance(each, ast.FunctionDef)}
        return found


@cache
def load() -> Wheel | None:
    return next((Wheel(path) for path in FOLDER.glob("torch_npu-*.whl")), None)
