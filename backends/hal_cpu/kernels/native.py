"""Compiling Python functions to C functions with Numba, cached on disk."""

import hashlib
import os
from functools import cache
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from hal_cpu.kernels.disk import cache_for

if hasattr(os, "register_at_fork"):  # a child would wait for ever for a lock that another thread held at the fork
    _release = global_compiler_lock.release
    os.register_at_fork(before=global_compiler_lock.acquire, after_in_parent=_release, after_in_child=_release)

jit = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
# For sums alone: any order of addition, so that the loop is vectorised.
jit_sum = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, fastmath={"reassoc"})


def native(function: Any, signature: Any) -> Any:
    """The result's `address` is valid while the result lives."""
    # Numba's cache watches only the function's own file. The name of the cache file brings in the others.
    function.__qualname__ = f"{function.__name__}_{_sources_digest()}"
    compiled: Any = CFunc(function, (signature.args, signature.return_type), {}, {"error_model": "numpy"})
    compiled._cache = cache_for(function)
    compiled.compile()
    return compiled


@intrinsic
def invoke(_: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at `address`, which returns an int64, with a tuple's items."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = [builder.extract_value(values[1], at) for at in range(len(arguments))]
        function = ir.FunctionType(ir.IntType(64), [value.type for value in given])
        return builder.call(builder.inttoptr(values[0], function.as_pointer()), given)

    return types.int64(address, arguments), emit


@cache
def _sources_digest() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
