"""Has every Python process that finds this on its path take the sanitized extension for kvflow's own."""

import os
import sys
from importlib.util import spec_from_file_location


class Sanitized:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "kvflow._native.binding":
            return spec_from_file_location(name, os.environ["KVFLOW_TEST_EXTENSION"])


sys.meta_path.insert(0, Sanitized)
