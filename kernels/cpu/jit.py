"""How the kernels are compiled, cached and spread over threads."""

import contextlib
import hashlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import torch
from llvmlite import binding
from numba.extending import register_jitable

from samebits.kernels import arithmetic

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

# Division by zero follows IEEE 754 instead of raising.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}
# Waking another thread costs about as much as this many products.
_PRODUCTS_PER_THREAD = 100_000
# numba's fallback thread pool aborts the process if two threads enter it.
_pool_lock = threading.Lock()


def _build_digest() -> str:
    digest = hashlib.sha256(f"{numba.__version__} {binding.get_host_cpu_name()}".encode())
    digest.update(f"{numba.config.CPU_NAME} {numba.config.CPU_FEATURES}".encode())
    for path in [Path(arithmetic.__file__), *sorted(Path(__file__).parent.glob("*.py"))]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


_BUILD = _build_digest()


def _compile_lazily(function: Callable[..., Any], name: str, **options: bool) -> Any:
    # numba names cache files after the function, and watches only that function's own file. With every
    # source in the name, no edit can leave a stale kernel in use.
    function.__qualname__ = f"{name}_{_BUILD}"
    dispatcher = numba.njit(nogil=True, **_OPTIONS, **options)(function)
    with contextlib.suppress(RuntimeError):  # no folder is writable
        dispatcher.enable_caching()
    return dispatcher


def helper(function: FunctionT) -> FunctionT:
    """A function that only compiled code calls."""
    return cast(FunctionT, register_jitable(**_OPTIONS)(function))


def kernel(function: FunctionT) -> FunctionT:
    """A function that Python calls, always with the same types: ints, which may be addresses, and floats."""
    return cast(FunctionT, _compile_lazily(function, function.__name__))


def parallel_kernel(share: Callable[..., None]) -> Callable[..., None]:
    """Turn the helper `share(thread, threads, *arguments)` into `launch(products, *arguments)`.

    `products` estimates the work. It decides how many of torch's threads to use, and nothing else.
    """

    def spread(threads: int, arguments: tuple[Any, ...]) -> None:
        if threads == 1:
            share(0, 1, *arguments)
        else:
            for thread in numba.prange(threads):
                share(numba.int64(thread), threads, *arguments)

    compiled = _compile_lazily(spread, share.__name__, parallel=True)

    def launch(products: int, *arguments: float) -> None:
        threads = torch.get_num_threads()
        with _pool_lock:
            _size_pool(threads)
            compiled(min(threads, products // _PRODUCTS_PER_THREAD + 1), arguments)

    return launch


_pool = threading.local()


def _size_pool(threads: int) -> None:
    """Where torch and numba both use OpenMP, they share one pool as long as they agree on its size."""
    if getattr(_pool, "threads", None) != threads:
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        # Starting numba's pool overwrites the OpenMP setting that torch reads.
        torch.set_num_threads(threads)
        _pool.threads = threads
