"""Engines that share a model, with threads for ranks."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from specdec import SamplingParams
from specdec.config import EngineConfig
from specdec.engine.core import Engine
from specdec.engine.request import Request
from specdec.models.sharding import Group
from specdec.worker.loading import load
from specdec.worker.peers import Peers
from specdec.worker.worker import LocalExecutor
from tests.support.parallel import OPTIONS
from tests.support.waiting import PATIENCE


class Threads:
    def __init__(self, rank, posts, barrier):
        self._rank, self._posts, self._barrier = rank, posts, barrier

    def _everyones(self, x):
        self._posts[self._rank] = x.clone()
        self._barrier.wait()
        stacked = torch.stack(self._posts)
        self._barrier.wait()
        return stacked

    def all_reduce(self, x):
        x.copy_(self._everyones(x).sum(0))

    def all_gather(self, x, into):
        into.copy_(self._everyones(x))

    def broadcast(self, x):
        x.copy_(self._everyones(x)[0])


def on_threads(size, work):
    posts, barrier = [None] * size, threading.Barrier(size, timeout=PATIENCE)
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(work, [Group(rank, size, Threads(rank, posts, barrier)) for rank in range(size)]))


def engine_on(group, model, **options):
    peers = Peers()
    peers.group = group
    options |= {"model": model, "tensor_parallel_size": group.size, "graph_config": {"mode": "none"}}
    return Engine(LocalExecutor(load(EngineConfig.parse("config", OPTIONS | options), peers=peers)))


def answer(engine):
    """Tokens, and the logits of the last step."""
    request = Request([3, 127, 64, 0, 31, 32], SamplingParams(seed=1), 12)
    engine.add([request])
    while not request.finish_reason:
        engine.step()
    return request.tokens, engine.executor.worker.runner.step.buffers.logits.tensor[0, 0]
