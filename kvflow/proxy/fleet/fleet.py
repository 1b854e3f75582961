"""The workers that a process knows, and the pool of them that serves each model."""

import asyncio
from collections.abc import Iterable

from ..._native import SharedCounters
from ..failures import ProxyError, bad_request, no_worker, shutting_down
from ..settings import Settings
from ..urls import ROLES, Role
from .workers import State, Worker

Key = tuple[Role, str]


class Pool:
    """Workers that serve one model."""

    def __init__(self, workers: Iterable[Worker], model: str | None = None) -> None:
        everyone, self._model = list(workers), model
        self.workers = {role: [each for each in everyone if each.role == role] for role in ROLES}
        # For each worker, those of the other role that have its weights. Alike workers share a list.
        self.partners: dict[Worker, list[Worker]] = {}
        kinds: dict[object, list[Worker]] = {}
        for worker in everyone:
            said = worker.state.description
            if (kind := (worker.role, worker.url.weights, said.models, said.path, said.version)) not in kinds:
                kinds[kind] = [
                    each for each in everyone if each.role != worker.role and worker.has_weights_of(each)
                ]
            self.partners[worker] = kinds[kind]
        self.paired = {role: [each for each in self.workers[role] if self.partners[each]] for role in ROLES}
        self.mixed = any(
            len(self.partners[each]) < len(self.workers["decode"]) for each in self.workers["prefill"]
        )

    def lacking(self, role: Role) -> ProxyError:
        return no_worker(f"no {role} worker {f'of {self._model!r:.100} ' if self._model else ''}is healthy")

    def unpaired(self) -> ProxyError:
        for role in ROLES:
            if not self.workers[role]:
                return self.lacking(role)
        prefill, decode = (_weights_of(self.workers[role][0]) for role in ROLES)
        return no_worker(
            f"no prefill worker has the weights of a decode worker: one has {prefill}, and the other "
            f"{decode}; if only their paths differ, add the same '?weights=NAME' to the address of each"
        )


def _weights_of(worker: Worker) -> str:
    said = worker.state.description
    return " ".join(
        f"{each!r:.200}"
        for each in (min(said.models, default=""), worker.url.weights, said.path, said.version)
        if each
    )


class Fleet:
    def __init__(self, settings: Settings, counters: SharedCounters) -> None:
        self.workers: dict[Key, Worker] = {}
        self._settings, self._counters = settings, counters
        self._leaving: set[Worker] = set()  # No longer listed, but this process still has calls to them.
        self._models: set[str] = set()  # Also those that are gone, whose requests must not get another model.
        self._may_have_more_models = False  # A worker of each role has yet to say what it serves.
        self._pools: dict[str | None, Pool] = {}

    def ready(self, role: Role) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.role == role and worker.ready]

    def pool(self, model: str | None) -> Pool:
        """Raises Failure if the model is not known, and there are several."""
        name = model
        if name and name not in self._models:
            base = name.partition(":")[0]  # As SGLang names an adapter.
            name = base if base in self._models else None
        if model and not name and self._may_have_more_models:
            raise no_worker(f"no worker that has come up serves the model {model!r:.200}")
        if pool := self._pools.get(name):
            return pool
        listings = [models for each in self.workers.values() if (models := each.state.description.models)]
        # With one model, another name gets what one server would give it.
        if name is None and listings and not frozenset.intersection(*listings):
            if model is None:
                raise bad_request("the proxy serves several models, so a request must name its model")
            raise ProxyError(404, "model_not_found", f"no worker serves the model {model!r:.200}")
        workers = [
            each for each in self.workers.values() if each.ready and (name is None or each.serves(name))
        ]
        return self._pools.setdefault(name, Pool(workers, name))

    def set(self, state: State) -> Worker:
        worker = self.workers.get(key := (state.role, state.url.name))
        if worker and worker.state.slot != state.slot:
            self.drop(worker)
            worker = None
        if not worker:
            worker = self.workers[key] = Worker(state, self._counters)
        elif worker.state == state:
            return worker
        else:
            worker.update(state)
        self._models |= state.description.models
        self._changed()
        return worker

    def drop(self, worker: Worker) -> None:
        self._leaving.add(self.workers.pop((worker.role, worker.name)))
        self._changed()

    def _changed(self) -> None:
        self._pools.clear()
        unheard = {
            each.role for each in self.workers.values() if not (each.state.described or each.state.draining)
        }
        self._may_have_more_models = bool(self._models) and len(unheard) == len(ROLES)

    def snapshot(self) -> tuple[list[State], list[str]]:
        return [worker.state for worker in self.workers.values()], list(self._models)

    async def adopt(self, states: list[State], models: list[str]) -> None:
        """Take the leader's snapshot."""
        self._models.update(models)
        for worker in set(self.workers.values()) - {self.set(state) for state in states}:
            self.drop(worker)

    async def tend(self) -> None:
        """End the calls that have been silent for too long, and close the connections that are not in use."""
        settings = self._settings
        while True:
            await asyncio.sleep(settings.health_interval)
            for worker in [*self.workers.values(), *self._leaving]:
                limit = settings.health_timeout if worker.state.frozen else settings.worker_timeout
                error = ProxyError(
                    504, "worker_timeout", f"{worker} was silent for {limit:g} s", culprit=worker
                )
                worker.abort_requests(error, silent_for=limit)
                worker.close_idle()
            for worker in [each for each in self._leaving if not each.requests]:
                self._leaving.remove(worker)
                worker.close_idle(older_than=0)

    def abort_requests(self) -> None:
        for worker in [*self.workers.values(), *self._leaving]:
            worker.abort_requests(shutting_down())
            worker.close_idle(older_than=0)

    def close(self) -> None:
        self.abort_requests()
        for each in self.workers, self._leaving, self._pools:
            each.clear()
