"""With this folder on PYTHONPATH, every Python process loads the engine in SANITIZED_ENGINE."""

import importlib.util
import os
import sys


class SanitizedEngine:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "elastic_comm.core._engine":
            return importlib.util.spec_from_file_location(name, os.environ["SANITIZED_ENGINE"])
        return None


sys.meta_path.insert(0, SanitizedEngine)
