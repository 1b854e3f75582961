"""Programs that run beside a test, each with a log of its own."""

import asyncio
import contextlib
import subprocess

from support import require


@contextlib.contextmanager
def running(folder, program, *words, **options):
    """Each option is a flag, with dashes for its underscores."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    with (folder / f"{program}.log").open("w") as log:
        process = subprocess.Popen([program, *words, *flags], stdout=log, stderr=log)
    try:
        yield
        assert process.poll() is None, (
            f"{program} has ended:\n{(folder / f'{program}.log').read_text()[-4000:]}"
        )
    finally:
        process.kill()
        process.wait()


async def run(*command, input="", **options):
    """Give its output. It must succeed."""
    try:
        process = await asyncio.create_subprocess_exec(
            *map(str, command),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            **options,
        )
    except FileNotFoundError:
        require(False, f"{command[0]} is not installed")
    output, errors = await process.communicate(input.encode())
    if process.returncode:
        raise CommandFailed(f"{' '.join(map(str, command))}\n{output.decode()}{errors.decode()}")
    return output.decode()


class CommandFailed(Exception):
    pass
