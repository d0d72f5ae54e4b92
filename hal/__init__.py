"""A hardware-abstraction layer for PyTorch programs: backends, their ops and their graphs."""

from hal.backend import Backend, Capabilities, Memory, Workload
from hal.errors import CaptureError, HalError
from hal.graphs.capture import Graph, Recording
from hal.graphs.eager import eager
from hal.graphs.graphed import graphed
from hal.graphs.params import GraphParams, GraphType
from hal.graphs.plan import CapturePlan
from hal.graphs.registry import GraphRegistry
from hal.ops.features import supports
from hal.ops.reference import Ops
from hal.ops.types import (
    Activation,
    Batch,
    Conv,
    DeltaRule,
    Experts,
    KVCache,
    Linear,
    Mamba2,
    Norm,
    Quantization,
    Router,
    SamplingState,
    Spans,
    StateSpace,
)
from hal.plugins import BackendInfo, claim_device, hookimpl, list_backends, load_backend

__all__ = [
    "Activation",
    "Backend",
    "BackendInfo",
    "Batch",
    "Capabilities",
    "CaptureError",
    "CapturePlan",
    "Conv",
    "DeltaRule",
    "Experts",
    "Graph",
    "GraphParams",
    "GraphRegistry",
    "GraphType",
    "HalError",
    "KVCache",
    "Linear",
    "Mamba2",
    "Memory",
    "Norm",
    "Ops",
    "Quantization",
    "Recording",
    "Router",
    "SamplingState",
    "Spans",
    "StateSpace",
    "Workload",
    "claim_device",
    "eager",
    "graphed",
    "hookimpl",
    "list_backends",
    "load_backend",
    "supports",
]
