"""With this folder on PYTHONPATH, certain prompts make a worker's engine misbehave."""

import os
import sys
import time
from importlib.machinery import PathFinder

CRASH, HANG, SLOW = [66] * 3, [77] * 3, [88] * 3
SLOW_SECONDS = 6


def _misbehave(prompt):
    if prompt == CRASH:
        os._exit(1)
    if prompt == HANG:
        time.sleep(10**6)
    if prompt == SLOW:
        end = time.monotonic() + SLOW_SECONDS
        while time.monotonic() < end:
            pass


class _Saboteur:
    def find_spec(self, name, path, target=None):
        if name != "samebits.workers.engine":
            return None
        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_patch(module):
            load(module)
            add = module.Engine.add
            module.Engine.add = lambda engine, request: (_misbehave(request.prompt), add(engine, request))

        spec.loader.exec_module = load_and_patch
        return spec


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Saboteur())
