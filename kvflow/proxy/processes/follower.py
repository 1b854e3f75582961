"""The program that a `Supervisor` starts. Its standard input says what to run."""

import pickle
import signal
import sys

import uvloop

if __name__ == "__main__":
    # A terminal or a service manager may signal every process, but it is for the leader to drain them all.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    main, seat = pickle.load(sys.stdin.buffer)
    uvloop.run(main(seat))
