"""DeepSeek with MTP on two ranks, each a process with an emulated device."""

import pickle
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from specdec import LLM, SamplingParams
from specdec.conformance.comparison import BOUND, require_same
from specdec.sampling import MAX_LOGPROBS
from specdec.worker.runner import Runner
from tests.support import models, mtp, published
from tests.support.eagle import worst_error
from tests.support.npu import emulated, hccl
from tests.support.parallel import running

pytestmark = pytest.mark.slow

PROMPTS = models.random_prompts([5, 40, 125], vocabulary=MAX_LOGPROBS)
PARAMS = SamplingParams(temperature=0, max_tokens=8, logprobs=MAX_LOGPROBS)
OPTIONS = {"backend": "ascend", "dtype": "float16", "max_num_seqs": 4, "graph_config": {"capture_sizes": [16]}}


def rank_program(folder):
    groups, submit, patch = hccl.register(), Runner.submit, pytest.MonkeyPatch()

    def and_run(self, plan):
        """A device runs by itself, but the emulator only while its host waits, and only rank 0 does."""
        step = submit(self, plan)
        torch.npu.synchronize()
        return step

    patch.setattr(Runner, "submit", and_run)
    drafts = mtp.watch_drafts(patch)
    with emulated() as npu:
        streams = npu.streams
        with LLM(folder, tensor_parallel_size=2, speculative_config=mtp.drafting(3), **OPTIONS) as llm:
            found = llm.generate(PROMPTS, PARAMS), drafts, llm.stats(), streams - npu.streams
    assert npu.ai_cpu_ops == []
    assert [group.aborted for group in groups] == [True]
    (folder / "found").write_bytes(pickle.dumps(found))


def test_two_ranks_keep_whole_graphs_and_abort_the_way_hccl_does(tmp_path):
    reference = published.make_deepseek(tmp_path, MAX_LOGPROBS)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"
    program = f"--master-port={port}", "-m", "tests.backends.ascend.test_sharded", tmp_path
    with ExitStack() as stack:
        root = Path(__file__).parents[3]
        nodes = [stack.enter_context(running(*torchrun, f"--node-rank={at}", *program, cwd=root)) for at in range(2)]
        with emulated(), LLM(tmp_path, **OPTIONS) as llm:
            plain = llm.generate(PROMPTS, PARAMS)
        assert [node.wait(timeout=300) for node in nodes] == [0, 0]
    outputs, drafts, stats, recordings = pickle.loads((tmp_path / "found").read_bytes())
    for actual, expected in zip(outputs, plain, strict=True):
        require_same("Against one rank", actual.outputs[0], expected.outputs[0], PARAMS, torch.float16)
    assert worst_error(drafts, reference) < BOUND[torch.float16]
    assert recordings == sum(stats["graphs"].values()) == 6
    assert (stats["tensor_parallel_size"], stats["eager_decode_steps"]) == (2, 0)


if __name__ == "__main__":
    rank_program(Path(sys.argv[1]))
