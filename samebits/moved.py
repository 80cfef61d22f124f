"""Earlier homes of the public classes. A pickle names its class's module, so these must still import."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "samebits.cluster.text.params": "samebits.cluster.requests.params",
    "samebits.deploy.llm": "samebits.deploy.offline.llm",
    "samebits.deploy.outputs": "samebits.deploy.offline.outputs",
    "samebits.kernels.errors": "samebits.errors",
}


class _Aliases(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_MOVED[module.__name__])


def install() -> None:
    sys.meta_path.append(_Aliases())
