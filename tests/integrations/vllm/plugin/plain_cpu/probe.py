"""Methods that a test calls in a server's workers, through `/collective_rpc`."""


class Probe:
    """For `--worker-extension-cls`, which mixes it into the worker."""

    def features(self):
        """What is in force, since vLLM turns settings off with no more than a line in its log."""
        config = self.vllm_config
        return {
            "steps_in_flight": config.max_concurrent_batches,
            "block_shapes": [list(layer.kv_cache.shape[1:]) for layer in self._attention_layers()],
            "tensor_parallel_size": config.parallel_config.tensor_parallel_size,
            "ranks_in_lockstep": config.parallel_config.data_parallel_size,
        }

    def erase_kv(self, layer):
        self._attention_layers()[int(layer)].kv_cache.zero_()

    def _attention_layers(self):
        layers = self.vllm_config.compilation_config.static_forward_context
        return [layers[name] for name in sorted(layers) if hasattr(layers[name], "kv_cache")]
