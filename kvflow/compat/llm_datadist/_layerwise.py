"""`transfer_cache_async`: a thread waits for each layer to be computed, and pushes it."""

import abc
import dataclasses
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy

from ...engine.lowlevel import fenced, grant_of
from ...errors import InvalidArgumentError, KVFlowError
from ...memory.handles import Cache as Handle
from .._addresses.ranges import check_apart
from .._failures import code_for, log
from ._checks import UINT32, integer, require
from ._cluster import LocalCluster
from ._plans import Tensors, TransferPlan
from ._status import CODES, LLMStatusCode
from ._transfer_configs import Config, TransferConfig

_PER_LAYER = 2


class LayerSynchronizer(abc.ABC):
    @abc.abstractmethod
    def synchronize_layer(self, layer_index: int, timeout_in_millis: int | None) -> bool:
        """Wait until the layer is in memory, and say whether it is. Called on the task's thread."""


class Blocks(NamedTuple):
    """With no `src`, the source is a batch row; with no `dst`, so is the destination."""

    src: list[int]
    dst: list[int]
    dst_nbytes: int


class Destination:
    """One config. All its layers are planned before the first is sent, so a mistake in it writes nothing."""

    def __init__(self, cluster: LocalCluster, src: Handle, config: Config, blocks: Blocks) -> None:
        self._cluster, self._src, self._blocks = cluster, src, blocks
        self._config = config = dataclasses.replace(config)
        self._plans: dict[int, list[TransferPlan]] = {}
        self.result: LLMStatusCode | None = None
        layers, odd = divmod(len(src.layers), _PER_LAYER)
        require(not odd, f"the source must have 2 tensors in each layer, but has {len(src.layers)} in all")
        self.layers = config.src_layer_range or range(layers)
        require(self.layers.stop <= layers, f"src_layer_range is {self.layers}, of {layers} layers")
        require(not (blocks.src and config.src_batch_index), "src_batch_index must be 0 with source blocks")
        if isinstance(config, TransferConfig):
            given, wanted = len(config.dst_addrs), _PER_LAYER * len(self.layers)
            require(given == wanted, f"{self.layers} needs {wanted} dst_addrs, not {given}")

    def send(self, layer: int) -> None:
        """Sets `result` if it fails, or if that was the last layer."""
        try:
            if layer == self.layers.start:
                self._plan_all()
            for plan in self._plans.pop(layer):
                # The stream holds the later layers' work too, so waiting for it would undo the overlap.
                plan.run(self._cluster.lowlevel, self._cluster.remotes.timeout, after_streams=False)
            if layer == self.layers[-1]:
                self.result = LLMStatusCode.LLM_SUCCESS
        except KVFlowError as error:
            self.result = code_for(f"transfer_cache_async of layer {layer}", error, CODES)
        except BaseException:
            log.exception("transfer_cache_async of layer %d failed", layer)
            self.result = LLMStatusCode.LLM_FAILED

    def _plan_all(self) -> None:
        places = self._places()
        for layer, keys, values in zip(self.layers, places[::2], places[1::2], strict=True):
            first, (cache, tensor, offset) = _PER_LAYER * layer, keys
            if values == (cache, tensor + 1, offset):  # One transfer can take both.
                self._plans[layer] = [self._plan(first, 2, *keys)]
            else:
                self._plans[layer] = [self._plan(first, 1, *keys), self._plan(first + 1, 1, *values)]
        self._check_apart(places)

    def _check_apart(self, places: list[tuple[Handle, int, int]]) -> None:
        """Each layer is a transfer of its own, so the engine cannot see that two of them overlap."""
        bases = {cache: grant_of(cache).addresses for cache in {place[0] for place in places}}
        starts = numpy.array([bases[cache][tensor] + offset for cache, tensor, offset in places])
        sources = grant_of(self._src).addresses[_PER_LAYER * self.layers.start :][: len(places)]
        blocks = numpy.array(self._blocks.dst or [0])
        sizes = numpy.array([Tensors(at[0] if self._blocks.dst else self._src).row_nbytes for at in places])
        targets = (starts[:, None] + sizes[:, None] * blocks).ravel()
        check_apart(numpy.repeat(sources, len(blocks)), targets, sizes.repeat(len(blocks)))

    def _places(self) -> list[tuple[Handle, int, int]]:
        """For each source tensor: the cache, tensor and offset that it goes to."""
        config, cluster = self._config, self._cluster
        peer = cluster.links.peer(config.dst_cluster_id)
        if isinstance(config, TransferConfig):
            return cluster.run(cluster.remotes.locate(peer, config.dst_addrs))
        cache, row, _ = cluster.run(cluster.remotes.find(peer, config.cache_key))
        layers = config.dst_layer_range
        tensors = Tensors(cache, range(_PER_LAYER * layers.start, _PER_LAYER * layers.stop))
        return [(cache, tensor, row * tensors.row_nbytes) for tensor in tensors.numbers]

    def _plan(self, first: int, count: int, cache: Handle, tensor: int, offset: int) -> TransferPlan:
        """For `count` source tensors from `first`, and the place of the first of them."""
        src = Tensors(self._src, range(first, first + count))
        dst = Tensors(cache, range(tensor, tensor + count))
        plan, blocks, src_row = TransferPlan(src, dst), self._blocks, self._config.src_batch_index
        row, within = divmod(offset, size := dst.row_nbytes)
        if not blocks.dst:
            return plan.row(src_row, row, src.row_nbytes, dst_offset=within)
        if within:
            raise InvalidArgumentError(f"an address lies {within} bytes into a block of {cache}")
        if blocks.dst_nbytes not in (0, size):
            raise InvalidArgumentError(f"the blocks of {cache} have {size} bytes, not {blocks.dst_nbytes}")
        ids = [row + block for block in blocks.dst]
        return plan.blocks(blocks.src, ids) if blocks.src else plan.row_into_blocks(src_row, ids)


class CacheTask:
    """A running `transfer_cache_async`. It stops at the first failure, and cannot be cancelled.

    Leave the source alone until it has ended. A timeout or Ctrl-C ends only the wait.
    """

    def __init__(self, synchronizer: LayerSynchronizer, destinations: Sequence[Destination]) -> None:
        self._destinations = destinations
        # `Thread.join` will not do: in Python 3.11, interrupting it marks the thread as ended.
        self._ended = threading.Event()
        self._sending, self._abandoned = threading.Lock(), False
        thread = threading.Thread(target=self._run, args=(synchronizer,), name="kvflow-layers")
        fenced(thread.start, self._abandon)

    def synchronize(self, timeout_in_millis: int | None = None) -> LLMStatusCode:
        """Wait, and give LLM_SUCCESS, the first failure, or LLM_TIMEOUT if the task is still running."""
        return next(filter(None, self.get_results(timeout_in_millis)), LLMStatusCode.LLM_SUCCESS)

    def get_results(self, timeout_in_millis: int | None = None) -> list[LLMStatusCode | None]:
        """Wait likewise, and give each config's code, or None if another's failure cut it short."""
        timeout = None
        if timeout_in_millis is not None:
            timeout = integer(timeout_in_millis, "timeout_in_millis", UINT32) / 1000
        ended = self._ended.wait(timeout)
        return [each.result if ended else LLMStatusCode.LLM_TIMEOUT for each in self._destinations]

    def _abandon(self) -> None:
        """After Ctrl-C the caller has no task to wait for, so stop sending before it goes on."""
        self._abandoned = True
        with self._sending:
            pass

    def _run(self, synchronizer: LayerSynchronizer) -> None:
        try:
            for layer in sorted({layer for each in self._destinations for layer in each.layers}):
                waiting = [each for each in self._destinations if layer in each.layers]
                if failure := _wait_for(synchronizer, layer):
                    for each in waiting:
                        each.result = failure
                    return
                for each in waiting:
                    with self._sending:
                        if not self._abandoned:
                            each.send(layer)
                    if each.result or self._abandoned:  # LLM_SUCCESS is 0.
                        return
        finally:
            self._ended.set()


def _wait_for(synchronizer: LayerSynchronizer, layer: int) -> LLMStatusCode:
    try:
        if synchronizer.synchronize_layer(layer, None):
            return LLMStatusCode.LLM_SUCCESS
    except BaseException:  # Whatever ends this thread must not read as success.
        log.exception("transfer_cache_async failed: synchronize_layer(%d) raised", layer)
        return LLMStatusCode.LLM_FAILED
    log.warning("transfer_cache_async failed: synchronize_layer(%d) gave False", layer)
    return LLMStatusCode.LLM_PARAM_INVALID
