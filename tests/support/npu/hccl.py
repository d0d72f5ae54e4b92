"""HCCL for ranks that each have an emulated device. A collective is queued like a kernel, and then runs over Gloo."""

from torch import distributed

from specdec.parallel.collectives import gloo_group
from specdec.parallel.launcher import RankInfo


class ProcessGroupHCCL:
    def __init__(self, store, rank, size, timeout):
        self._gloo = gloo_group(RankInfo(rank, size, rank, size), store, timeout)
        self.allreduce, self.broadcast = self._gloo.allreduce, self._gloo.broadcast
        self._allgather_base = self._gloo._allgather_base
        self.aborted = False

    def abort(self):
        """The real group inherits torch's, which does nothing."""

    def abort_hccl_comm(self, reason):
        self.aborted = True
        self._gloo.abort()


def register():
    """For the rest of this process. Returns a list that each new group is added to."""
    groups = []

    def create(*arguments):
        groups.append(ProcessGroupHCCL(*arguments))
        return groups[-1]

    distributed.Backend.register_backend("hccl", create, devices=["cpu"])
    return groups
