"""Starts the two ends' processes, and replaces them when they crash or hang, as a vendor's library may."""

import argparse
import os
import secrets
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import kvflow
from kvflow.cli import machine
from kvflow.cli.bench.remote import RemoteTarget
from kvflow.cli.harness.errors import MeasurementError
from kvflow.cli.harness.process import Process
from kvflow.cli.harness.sizes import FULL, SMOKE
from kvflow.cli.qualify.ends import Initiator, Target
from kvflow.cli.qualify.survey import Survey
from kvflow.cli.qualify.trial import Trial
from kvflow.control.address import Address

_ROUNDS = 3
_WAIT = 60  # A listener that has just been started must import torch first.
_TIMEOUT = 300
_PROCESS_NBYTES = 500_000_000  # Python, torch and the staging buffers


class Rig:
    ours: Survey
    theirs: Survey

    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._processes = args, ExitStack()
        self._trial: Trial | None = None
        self._expandable, self._wait = False, args.wait or _WAIT
        self.sizes = SMOKE if args.quick else FULL

    def trial(self, *, expandable: bool = False) -> Trial:
        """torch_npu chooses its kind of segment once for each process, so a change takes new ones."""
        if not self._trial or expandable != self._expandable:
            self.stop()
            with self.deadline(_TIMEOUT + self._wait):
                self._trial, self._expandable = self._start(expandable), expandable
        return self._trial

    def release(self) -> list[str]:
        """Have the ends free what a path held. Gives the warnings that they logged meanwhile."""
        notices = []
        for end in (self._trial.initiator, self._trial.target) if self._trial else ():
            end.drain()
            notices += end.call("notices")
            end.call("release")
        return list(dict.fromkeys(notices))

    def dismiss_listener(self) -> None:
        """It ends with this run, so that HIXL's ports are not left open."""
        if self._trial:
            self._trial.target.call("leave")

    def stop(self) -> None:
        self._trial = None
        self._processes.close()

    @contextmanager
    def deadline(self, seconds: float | None = None) -> Iterator[None]:
        """A process that is too late is stopped, since its reply would be taken for the next command's."""
        seconds = seconds or _TIMEOUT

        def expire(*_: object) -> None:
            raise TimeoutError

        before = signal.signal(signal.SIGALRM, expire)
        signal.setitimer(signal.ITIMER_REAL, min(seconds, 1e8))
        try:
            yield
        except kvflow.KVFlowError:  # A DeadlineError is a TimeoutError too.
            raise
        except TimeoutError:
            self.stop()
            raise MeasurementError(
                f"it hung, or is very slow: it had not ended after {seconds:g} s"
            ) from None
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)

    def _start(self, expandable: bool) -> Trial:
        args, enter, wait = self._args, self._processes.enter_context, self._wait
        # Beside its pool, an end holds a copy on its way from the device, and the calling end a second pool.
        nbytes = _PROCESS_NBYTES + 3 * self.sizes.paged.pool_nbytes
        machine.require_memory(nbytes if args.peer else 2 * nbytes, "use --quick")
        # Alone, a new secret keeps the host's other users out.
        trust = {"insecure": args.insecure} if args.peer else {"secret": secrets.token_hex()}
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        if not args.peer:
            env["PYTORCH_NPU_ALLOC_CONF"] = f"expandable_segments:{expandable}"

        initiator = enter(Process(Initiator, args.device, trust, env=env))
        if args.peer:
            target = enter(Process(RemoteTarget, args.peer, trust, wait, "qualify"))
        elif args.other_device:
            target = enter(Process(Target, args.other_device, trust, env=env))
        else:
            target = enter(Process(Target.after, args.device, trust, env=env))
        self.ours = initiator.call("survey")
        target.call("hello", kvflow.__version__)
        self.theirs = target.call("survey")
        target.call("require", nbytes)
        address = args.peer or target.call("listen", Address("127.0.0.1", 0))
        rounds = min(self.sizes.rounds, _ROUNDS)
        return Trial(initiator, target, address, bool(args.peer), self.sizes.paged, rounds, wait)
