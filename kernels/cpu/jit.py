"""How the kernels are compiled and cached."""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from llvmlite import binding
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.sigutils import normalize_signature
from numba.extending import intrinsic, register_jitable

from samebits.kernels import arithmetic

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

# Division by zero follows IEEE 754 instead of raising.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


def _build_digest() -> str:
    digest = hashlib.sha256(f"{numba.__version__} {binding.get_host_cpu_name()}".encode())
    digest.update(f"{numba.config.CPU_NAME} {numba.config.CPU_FEATURES}".encode())
    for path in [Path(arithmetic.__file__), *sorted(Path(__file__).parent.glob("*.py"))]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


_BUILD = _build_digest()


def _name_for_cache(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    # numba names cache files after the function, and watches only that function's own file. With every
    # source in the name, no edit can leave a stale kernel in use.
    function.__qualname__ = f"{name}_{_BUILD}"
    return function


class _Cache(FunctionCache):  # type: ignore[misc]
    """A cache only saves time, so a damaged file or a full disk costs a compilation and no more."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # unpickling a damaged file can raise anything
            with contextlib.suppress(OSError):
                self.flush()  # saving reads the index too
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(signature, compiled)


def _enable_caching(compiled: Any, function: Callable[..., Any]) -> None:
    with contextlib.suppress(RuntimeError):  # no folder is writable
        compiled._cache = _Cache(function)


def helper(function: FunctionT) -> FunctionT:
    """A function that compiled code calls."""
    return cast(FunctionT, register_jitable(**_OPTIONS)(function))


def kernel(function: FunctionT) -> FunctionT:
    """A function that Python calls, always with the same types: ints, which may be addresses, and floats."""
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(_name_for_cache(function, function.__name__))
    _enable_caching(dispatcher, function)
    return cast(FunctionT, dispatcher)


def compile_callback(function: Callable[..., None], name: str, signature: Any) -> Any:
    """Compile now, to a C function at the result's `address`."""
    _name_for_cache(function, name)
    callback = CFunc(function, normalize_signature(signature), locals={}, options={"error_model": "numpy"})
    _enable_caching(callback, function)
    callback.compile()
    return callback


def instruction(signature: Any, emit: Callable[..., Any]) -> Any:
    """A function for compiled code, whose LLVM IR is written by `emit(builder, *arguments)`."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return emit(builder, *arguments)

    typers = (
        lambda _, a: (signature, generate),
        lambda _, a, b: (signature, generate),
        lambda _, a, b, c: (signature, generate),
    )
    return intrinsic(typers[len(signature.args) - 1])
