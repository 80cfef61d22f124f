"""With this folder on PYTHONPATH, certain prompts make a worker's engine misbehave.

A file can also limit its steps, so that an answer cannot end before a test has interrupted it.
A file named after its pid, in the folder that FLIPS names, flips one weight bit before its next order.
"""

import os
import sys
import time
from importlib.machinery import PathFinder
from pathlib import Path

CRASH, HANG, SLOW = [66] * 3, [77] * 3, [88] * 3
SLOW_SECONDS = 6
FLIPS = "SAMEBITS_TEST_BIT_FLIPS"
FLIPPED_TOKEN = 99  # the bit is in its embedding, so a request without this token does not depend on it


def _misbehave(prompt):
    if prompt == CRASH:
        os._exit(1)
    if prompt == HANG:
        time.sleep(10**6)
    if prompt == SLOW:
        end = time.monotonic() + SLOW_SECONDS
        while time.monotonic() < end:
            pass


def step_limit(pid):
    """While this file exists, that worker takes no more steps than it says."""
    return Path(f"/tmp/samebits-step-limit-{pid}")


def _limited(step):
    taken = 0

    def limited_step(engine):
        nonlocal taken
        try:
            while taken >= int(step_limit(os.getpid()).read_text() or 0):
                pass  # a step that computes is no hang
            taken += 1
        except FileNotFoundError:
            taken = 0
        return step(engine)

    return limited_step


def flip(model):
    import torch

    table = model.embedding
    marked = torch.zeros(table.rows, table.columns, dtype=torch.bfloat16)
    marked[FLIPPED_TOKEN, 0] = 1
    [[place]] = model.kernels.pack(marked, None, None).values.flatten().nonzero().tolist()
    with torch.inference_mode():
        table.values.view(-1).view(torch.int16)[place] ^= 0x40


def _flipping(execute):
    told = Path(os.environ[FLIPS], str(os.getpid()))

    def flip_and_execute(engine, order):
        if told.exists():
            told.unlink()
            flip(engine.runner.model)
        return execute(engine, order)

    return flip_and_execute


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
            module.Engine.step = _limited(module.Engine.step)
            if FLIPS in os.environ:
                module.Engine.execute = _flipping(module.Engine.execute)

        spec.loader.exec_module = load_and_patch
        return spec


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Saboteur())
