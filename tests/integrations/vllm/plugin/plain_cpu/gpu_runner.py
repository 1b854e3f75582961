"""A platform for vLLM's GPU model runner, whose Triton kernels run in Triton's interpreter.

The CPU's own runner cannot speculate. vLLM takes this one whenever it finds Triton.
"""

from vllm.utils.cpu_resource_utils import get_memory_affinity

from .platform import PlainCpu


class InterpretedGpuRunner(PlainCpu):
    @classmethod
    def check_and_update_config(cls, config):
        """Keep the settings that a GPU's platform would, and the CPU's overrides."""
        settings = [
            (config.scheduler_config, "async_scheduling"),
            (config.scheduler_config, "enable_chunked_prefill"),
            (config.scheduler_config, "max_num_batched_tokens"),
            (config.cache_config, "enable_prefix_caching"),
            (config.cache_config, "block_size"),
        ]
        values = [getattr(part, name) for part, name in settings]
        super().check_and_update_config(config)
        for (part, name), value in zip(settings, values, strict=True):
            setattr(part, name, value)

    @classmethod
    def get_device_communicator_cls(cls):
        return "plain_cpu.communicator.PlainCommunicator"

    @classmethod
    def device_id_to_physical_device_id(cls, device_id):
        """A CPU's devices are its NUMA nodes. Let data-parallel ranks share one."""
        return get_memory_affinity()[0]
