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
from .._addresses.batch import Batch
from .._failures import code_for, log
from ._checks import UINT32, integer, require
from ._moves import Move, Tensors, row_nbytes
from ._node import Node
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
    """One config. All its moves are planned before the first, so a mistake in it writes nothing."""

    def __init__(self, node: Node, src: Handle, config: Config, blocks: Blocks) -> None:
        self._node, self._src, self._blocks = node, src, blocks
        self._config = config = dataclasses.replace(config)
        self._moves: dict[int, list[Move]] = {}
        self.result: LLMStatusCode | None = None
        layers, odd = divmod(len(src.layers), _PER_LAYER)
        require(not odd, f"the source must have 2 tensors in each layer, but has {len(src.layers)} in all")
        self.layers = config.src_layer_range or range(layers)
        require(self.layers.stop <= layers, f"src_layer_range is {self.layers}, of {layers} layers")
        require(not (blocks.src and config.src_batch_index), "src_batch_index must be 0 with source blocks")
        if isinstance(config, TransferConfig):
            given, wanted = len(config.dst_addrs), _PER_LAYER * len(self.layers)
            require(given == wanted, f"{self.layers} needs {wanted} dst_addrs, not {given}")

    async def send(self, layer: int) -> None:
        if layer == self.layers.start:
            await self._plan()
        for move in self._moves.pop(layer):
            await move.run(self._node.lowlevel, self._node.remotes.timeout)

    async def _plan(self) -> None:
        found = await self._places()
        places = iter(found)
        for layer in self.layers:
            first = _PER_LAYER * layer
            (cache, tensor, offset), values = next(places), next(places)
            if values == (cache, tensor + 1, offset):
                moves = [self._move(range(first, first + 2), cache, tensor, offset)]
            else:
                moves = [
                    self._move(range(first, first + 1), cache, tensor, offset),
                    self._move(range(first + 1, first + 2), *values),
                ]
            self._moves[layer] = moves
        self._check_apart(found)

    def _check_apart(self, places: list[tuple[Handle, int, int]]) -> None:
        """Each layer moves by itself, so no move sees where the others land."""
        bases = {cache: grant_of(cache).addresses for cache in {place[0] for place in places}}
        starts = numpy.array([bases[cache][tensor] + offset for cache, tensor, offset in places])
        sources = grant_of(self._src).addresses[
            _PER_LAYER * self.layers.start : _PER_LAYER * self.layers.stop
        ]
        blocks = numpy.array(self._blocks.dst or [0])
        sizes = numpy.array([row_nbytes(cache if self._blocks.dst else self._src) for cache, _, _ in places])
        landings = (starts[:, None] + sizes[:, None] * blocks).ravel()
        Batch(numpy.repeat(sources, len(blocks)), landings, sizes.repeat(len(blocks))).check_apart(write=True)

    async def _places(self) -> list[tuple[Handle, int, int]]:
        """For each source tensor: the cache, tensor and offset that it goes to."""
        config, remotes = self._config, self._node.remotes
        if isinstance(config, TransferConfig):
            return await remotes.locate(config.dst_cluster_id, config.dst_addrs)
        cache, row, _ = await remotes.find(config.cache_key)
        layers = config.dst_layer_range
        tensors = Tensors.of(cache, range(_PER_LAYER * layers.start, _PER_LAYER * layers.stop))
        return [(cache, tensor, row * tensors.row_nbytes) for tensor in tensors.numbers]

    def _move(self, tensors: range, cache: Handle, first: int, offset: int) -> Move:
        move = Move(Tensors.of(self._src, tensors), Tensors.of(cache, range(first, first + len(tensors))))
        blocks, src_row, size = self._blocks, self._config.src_batch_index, row_nbytes(cache)
        row, within = divmod(offset, size)
        if not blocks.dst:
            return move.row(src_row, row, row_nbytes(self._src), dst_offset=within)
        if within:
            raise InvalidArgumentError(f"an address lies {within} bytes into a block of {cache}")
        if blocks.dst_nbytes not in (0, size):
            raise InvalidArgumentError(f"the blocks of {cache} have {size} bytes, not {blocks.dst_nbytes}")
        dst = [row + block for block in blocks.dst]
        return move.blocks(blocks.src, dst) if blocks.src else move.row_into_blocks(src_row, dst)


class CacheTask:
    """A running `transfer_cache_async`. It stops at the first failure, and cannot be cancelled."""

    def __init__(
        self, node: Node, synchronizer: LayerSynchronizer, destinations: Sequence[Destination]
    ) -> None:
        self._destinations = destinations
        # Not the thread's own state: in Python 3.11, an interrupted `join` marks it as ended.
        self._ended = threading.Event()
        self._sending, self._abandoned = threading.Lock(), False
        thread = threading.Thread(target=self._run, args=(node, synchronizer), name="kvflow-layers")
        fenced(thread.start, self._abandon)

    def synchronize(self, timeout_in_millis: int | None = None) -> LLMStatusCode:
        """The first failure, or LLM_TIMEOUT while the task is still running."""
        return next(filter(None, self.get_results(timeout_in_millis)), LLMStatusCode.LLM_SUCCESS)

    def get_results(self, timeout_in_millis: int | None = None) -> list[LLMStatusCode | None]:
        """A code for each config, or None for one that another's failure cut short."""
        timeout = None
        if timeout_in_millis is not None:
            timeout = integer(timeout_in_millis, "timeout_in_millis", UINT32) / 1000
        ended = self._ended.wait(timeout)
        return [each.result if ended else LLMStatusCode.LLM_TIMEOUT for each in self._destinations]

    def _abandon(self) -> None:
        """Ctrl-C has kept this task from its caller, who could never wait for it."""
        self._abandoned = True
        with self._sending:
            pass

    def _run(self, node: Node, synchronizer: LayerSynchronizer) -> None:
        try:
            self._send_layers(node, synchronizer)
        finally:
            self._ended.set()

    def _send_layers(self, node: Node, synchronizer: LayerSynchronizer) -> None:
        for layer in sorted({layer for each in self._destinations for layer in each.layers}):
            waiting = [each for each in self._destinations if layer in each.layers]
            if failure := _wait_for(synchronizer, layer):
                for each in waiting:
                    each.result = failure
                return
            for each in waiting:
                # No stream is waited for: it holds the later layers' work too, and would undo the overlap.
                with self._sending:
                    failure = LLMStatusCode.LLM_FAILED if self._abandoned else _send(node, each, layer)
                if failure:
                    each.result = failure
                    return
                if layer == each.layers[-1]:
                    each.result = LLMStatusCode.LLM_SUCCESS


def _wait_for(synchronizer: LayerSynchronizer, layer: int) -> LLMStatusCode:
    try:
        if synchronizer.synchronize_layer(layer, None):
            return LLMStatusCode.LLM_SUCCESS
    except BaseException:  # Whatever ends this thread must not read as success.
        log.exception("transfer_cache_async failed: synchronize_layer(%d) raised", layer)
        return LLMStatusCode.LLM_FAILED
    log.warning("transfer_cache_async failed: synchronize_layer(%d) gave False", layer)
    return LLMStatusCode.LLM_PARAM_INVALID


def _send(node: Node, destination: Destination, layer: int) -> LLMStatusCode:
    try:
        node.run(destination.send(layer))
    except KVFlowError as error:
        return code_for(f"transfer_cache_async of layer {layer}", error, CODES)
    except BaseException:
        log.exception("transfer_cache_async of layer %d failed", layer)
        return LLMStatusCode.LLM_FAILED
    return LLMStatusCode.LLM_SUCCESS
