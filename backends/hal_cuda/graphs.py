"""Recording CUDA graphs, and recovering from a capture that fails."""

import ctypes
import gc
import threading
import warnings
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any

import torch
from torch.nn import functional

import hal

_THREAD_LOCAL_MODE = 1  # CU_STREAM_CAPTURE_MODE_THREAD_LOCAL

# Captures take turns: they share a stream, the default random generator and the garbage collector's switch.
_turn = threading.RLock()


class Pool:
    """Device memory that a backend's graphs share."""

    def __init__(self, device: torch.device) -> None:
        self._stream = _side_stream(device)
        self._handle = torch.cuda.graph_pool_handle()
        # torch retires a pool with its last graph and then refuses its handle, so an empty graph holds it open.
        self._anchor = self.record()
        self._anchor.begin()
        self._anchor.end()

    def record(self) -> "CudaRecording":
        return CudaRecording(self._stream, self._handle)


class CudaRecording(hal.Recording):
    """One CUDA graph. Unlike `torch.cuda.graph`, capturing it neither waits for the device nor empties caches."""

    def __init__(self, stream: torch.cuda.Stream, pool: Any) -> None:
        self._stream = stream
        self._pool = pool
        self._graph = torch.cuda.CUDAGraph()
        self._capturing: ExitStack | None = None

    def begin(self) -> None:
        with ExitStack() as stack:
            stack.enter_context(_turn)
            if gc.isenabled():  # Collecting an old graph in mid-capture would spoil this one.
                gc.disable()
                stack.callback(gc.enable)
            stack.enter_context(torch.cuda.stream(self._stream))
            _warm_cublas(self._stream.device)
            # The generator's graph state is made here, and later captures write to it in any mode.
            with torch.inference_mode(False):
                self._graph.capture_begin(self._pool, capture_error_mode="thread_local")
            self._capturing = stack.pop_all()

    def end(self) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            self._graph.capture_end()
        self._leave()

    def replay(self) -> None:
        self._graph.replay()

    def close(self) -> None:
        try:
            if self._capturing:
                # torch restores its allocators and generator only after a capture that ends well, so give it one.
                _restart_capture(self._stream)
                with suppress(RuntimeError):  # The failure that led here is the one to report.
                    self.end()
        finally:
            self._leave()
        self._graph.reset()

    def _leave(self) -> None:
        if self._capturing:
            self._capturing.close()
            self._capturing = None


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the process, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


def _warm_cublas(device: torch.device) -> None:
    """Make this thread's workspaces for the current stream now, or they would pin the graph pool for good."""
    square = torch.zeros(16, 16, dtype=torch.float16, device=device)
    for bias in (None, square[0]):
        functional.linear(square, square, bias)


def _restart_capture(stream: torch.cuda.Stream) -> None:
    """Swap the stream's capture, whether sound, spoilt or already over, for an empty one."""
    driver = ctypes.CDLL("libcuda.so.1")
    handle, graph = ctypes.c_void_p(stream.cuda_stream), ctypes.c_void_p()
    driver.cuStreamEndCapture(handle, ctypes.byref(graph))
    if graph:
        driver.cuGraphDestroy(graph)
    driver.cuStreamBeginCapture_v2(handle, _THREAD_LOCAL_MODE)
