"""The collectives with which data-parallel ranks share their experts. vLLM's CPU communicator lacks them."""

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class PlainCommunicator(CpuCommunicator):
    """`sizes` has each rank's number of tokens."""

    def all_gatherv(self, input_, dim=0, sizes=None):
        if isinstance(input_, list):
            return [self.all_gatherv(each, dim, sizes) for each in input_]
        assert dim == 0 and len(input_) == sizes[self.rank_in_group]
        whole = input_.new_zeros(sum(sizes), *input_.shape[1:])
        whole.split(sizes)[self.rank_in_group].copy_(input_)
        return self.all_reduce(whole)

    def reduce_scatterv(self, input_, dim=-1, sizes=None):
        return torch.split(self.all_reduce(input_.clone()), sizes, dim)[self.rank_in_group]
