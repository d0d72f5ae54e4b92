"""From a target to a head: the checks, then answering, then training."""

import gc
import hashlib
import json
import logging
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

import hal
from specdec.common import checks
from specdec.common.progress import progress
from specdec.config import EngineConfig
from specdec.errors import SpecdecError
from specdec.models.checkpoint.tensors import stored_tensors
from specdec.models.source import ModelSource
from specdec.train.answering import Answerer
from specdec.train.borrowing import borrow_answers, lending_run
from specdec.train.budget import Budget
from specdec.train.collecting import Collecting
from specdec.train.fitting import Fitting
from specdec.train.folder import CONFIG, WEIGHTS, Folder, Run, open_folder
from specdec.train.methods import METHODS
from specdec.train.questions import Questions
from specdec.train.shapes import taps_for
from specdec.train.shards import LEAST_ANSWERS, Shards
from specdec.train.world import World, join
from specdec.worker.memory import is_out_of_memory
from specdec.worker.revisions import pinned

log = logging.getLogger(__name__)

_CONTEXT, _LEAST_CONTEXT = 1024, 16
_LEAST_REQUESTS = 48  # answering wants throughput, whatever the device's default
_MEMORY_UTILIZATION, _RECORDER_SHARE = 0.7, 0.15
_ENOUGH_HELD_OUT_STEPS = 100  # with fewer, the data is scant and the reported acceptance is mostly chance


@dataclass(frozen=True, kw_only=True)
class Job:
    """The command's flags. `engine` holds `LLM` options."""

    engine: dict[str, Any]
    output: Path
    minutes: float
    data: Path | None
    chat: bool
    max_tokens: int
    max_disk: float  # GiB
    method: str = "eagle3"
    answers_from: Path | None = None


def train(job: Job, started: float | None = None) -> dict[str, Any]:
    """Returns a JSON-ready report. The budget runs from `started`, a reading of `time.monotonic`.

    Under torchrun every rank calls this, and gets the same report.
    """
    started = started or time.monotonic()
    job = replace(job, method=checks.choice("--method", job.method, list(METHODS)))
    checks.number("--minutes", job.minutes, 0, 10**6, above=True)
    checks.number("--max-disk", job.max_disk, 0, 10**6, above=True)
    checks.integer("--max-tokens", job.max_tokens, 4, 2**24)
    config = EngineConfig.parse("config", {"memory_utilization": _MEMORY_UTILIZATION} | job.engine)
    if config.speculative_config:
        raise SpecdecError("Training takes no speculative_config: the target answers on its own.")
    if config.tensor_parallel_size > 1:
        raise SpecdecError("Leave tensor_parallel_size out. To use several devices, train under torchrun.")
    config = pinned(config)  # the engine that answers opens the model again
    source = ModelSource.open(config)
    context = checks.integer("max_model_len", config.max_model_len or _context(source), _LEAST_CONTEXT, 2**24)
    job = replace(job, max_tokens=min(job.max_tokens, context // 2))
    questions = Questions(source, job.data, job.chat, context - job.max_tokens)
    taps = list(taps_for(source.arch))
    fresh = Run(config.model, _fingerprint(source), questions.fingerprint, taps, method=job.method)
    lender = None if job.answers_from is None else lending_run(job.answers_from, fresh)

    with join(config) as (world, backend), open_folder(job.output, fresh, world) as folder:
        if lender and not folder.run.answers:
            borrow_answers(folder, lender, world)
        config = replace(config, backend=backend, backend_options=None, max_model_len=context)
        report, saved = folder.run.report, all((job.output / name).exists() for name in (CONFIG, WEIGHTS))
        if report and report["training_steps"] and report["minutes"] >= job.minutes and all(world.gather(saved)):
            log.info("This run is finished. A larger --minutes continues it.")
            return report
        with progress("Training", 60 * job.minutes, world.leads) as advance, torch.inference_mode(False):
            budget = Budget(folder.run, world, 60 * job.minutes, started, advance)
            try:
                return _work(job, folder, budget, world, source, questions, config, backend)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                raise SpecdecError(f"Memory ran out. Lower --max-model-len or --max-num-seqs. {error}") from error


def _work(
    job: Job,
    folder: Folder,
    budget: Budget,
    world: World,
    source: ModelSource,
    questions: Questions,
    config: EngineConfig,
    backend: hal.Backend,
) -> dict[str, Any]:
    run, shards = folder.run, Shards(folder, world)
    run.report = None
    if run.answers:
        log.info("%s Resuming with %d answers.", budget, run.answers)
    config = replace(config, max_num_seqs=config.max_num_seqs or _max_num_seqs(backend, source, config, len(run.taps)))
    Collecting(folder, shards, budget, world, int(job.max_disk * 2**30)).collect(
        questions, lambda: Answerer(config, tuple(run.taps), questions, job.max_tokens)
    )
    if run.answers < LEAST_ANSWERS:
        if not run.exhausted and budget.left() <= 0:
            folder.save_run()
            raise budget.too_short()
        raise SpecdecError(
            f"Training needs at least {LEAST_ANSWERS} answers of 2 tokens or more, and has {run.answers}. "
            "Give more prompts in --data, with another --output."
        )
    gc.collect()  # the engine's cycles hold the target's weights
    backend.close()  # and the device keeps what they freed

    fitting = Fitting(folder, shards, budget, world, source, backend)
    steps_before = fitting.tally.steps
    acceptance = fitting.train()
    if world.leads and fitting.tally.steps == steps_before:
        log.warning("This attempt added no training step, so the head is that of step %d.", steps_before)
    if world.leads and (acceptance.steps < _ENOUGH_HELD_OUT_STEPS or fitting.tally.tokens < run.tokens):
        more = "More prompts in --data" if run.exhausted and fitting.tally.tokens >= run.tokens else "More --minutes"
        log.warning("The head has had little training, so expect little of it. %s would give a better one.", more)
    run.report = {
        "method": job.method,
        "minutes": job.minutes,
        "seconds": round(budget.spent(), 1),
        "backend": backend.name,
        "ranks": world.size,
        "dtype": str(fitting.arithmetic.dtype).removeprefix("torch."),
        "answers": run.answers,
        "tokens": run.tokens,
        "training_steps": fitting.tally.steps,
        "passes": round(fitting.tally.tokens / run.tokens, 2),
        "held_out": asdict(acceptance) | {"tokens_per_step": acceptance.tokens_per_step},
    }
    folder.save_run()
    return run.report


def _context(source: ModelSource) -> int:
    return min(_CONTEXT, source.arch.max_positions)


def _max_num_seqs(backend: hal.Backend, source: ModelSource, config: EngineConfig, taps: int) -> int:
    """As many as keep the recorded states within a share of the memory."""
    wanted, memory = max(_LEAST_REQUESTS, backend.capabilities.max_num_seqs), backend.memory()
    per_request = (config.max_model_len or _CONTEXT) * (taps + 1) * source.arch.hidden * 4
    return wanted if memory is None else max(1, min(wanted, int(memory.free * _RECORDER_SHARE) // per_request))


def _fingerprint(source: ModelSource) -> str:
    """Of each tensor's first row, so that it tells fine-tunes apart and survives a move or a new sharding."""
    if source.dummy:
        return hashlib.sha256(json.dumps(source.checkpoint.config, sort_keys=True).encode()).hexdigest()
    rows = {}
    for name, tensor in (source.tensors() if source.checkpoint.gguf else stored_tensors(source.checkpoint)).items():
        row = tensor.part((slice(0, 1),)) if tensor.shape and all(tensor.shape) else tensor.read()
        rows[name] = row.double().numpy().tobytes()
    return hashlib.sha256(b"".join(name.encode() + rows[name] for name in sorted(rows))).hexdigest()
