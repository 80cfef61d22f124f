"""With this folder on PYTHONPATH, a worker flips one bit of its weights when it is told to.

It is told by a file that is named after its pid, in the folder that VARIABLE names. It obeys before its next
order.
"""

import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

VARIABLE = "SAMEBITS_TEST_BIT_FLIPS"
TOKEN = 99  # the bit is in its embedding, so a request without this token does not depend on it


def flip(model):
    import torch

    table = model.embedding
    marked = torch.zeros(table.rows, table.columns, dtype=torch.bfloat16)
    marked[TOKEN, 0] = 1
    [[place]] = model.kernels.pack(marked, None, None).values.flatten().nonzero().tolist()
    with torch.inference_mode():
        table.values.view(-1).view(torch.int16)[place] ^= 0x40


class _Flipper:
    def find_spec(self, name, path, target=None):
        if name != "samebits.workers.engine":
            return None
        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_patch(module):
            load(module)
            execute, told = module.Engine.execute, Path(os.environ[VARIABLE], str(os.getpid()))

            def flip_and_execute(engine, order):
                if told.exists():
                    told.unlink()
                    flip(engine.runner.model)
                return execute(engine, order)

            module.Engine.execute = flip_and_execute

        spec.loader.exec_module = load_and_patch
        return spec


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Flipper())
