"""Compiles the extension's sources on several cores. Setuptools takes them one at a time."""

import os
from concurrent.futures import ThreadPoolExecutor
from glob import glob

from setuptools import Extension
from setuptools.command.build_ext import build_ext

# A compiler takes about 300 MB, and a container may see far more cores than it has memory for.
MAX_COMPILERS = 8


class ParallelBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        # They are found and not listed, so that a new back end needs no line in the build.
        extension.sources += sorted(glob("kvflow/_native/*/**/*.cpp", recursive=True))
        super().build_extension(extension)

    def build_extensions(self) -> None:
        compile_in_turn = self.compiler.compile

        def compile_side_by_side(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MAX_COMPILERS)) as compilers:
                built = compilers.map(lambda source: compile_in_turn([source], **options), sources)
                return [path for paths in built for path in paths]

        self.compiler.compile = compile_side_by_side
        super().build_extensions()
