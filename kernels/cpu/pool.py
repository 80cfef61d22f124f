"""The threads that share a kernel's work.

A job is cut into pieces, which the caller and its helpers claim one by one. The caller never waits for a
helper to arrive, so on a busy machine it just does more pieces itself. OpenMP, which numba would use, ends
each job at a barrier, and there a thread without a core stalls every product for a whole time slice.
"""

import atexit
import functools
import inspect
import os
import struct
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types

from samebits.kernels.cpu.jit import compile_callback, helper, instruction, kernel
from samebits.kernels.cpu.memory import Pointer, at, int64s, load_tuple

# Handing a piece to another thread costs about as much as this many products.
_PRODUCTS_PER_PIECE = 150_000
_PIECES_PER_THREAD = 4
# How often an idle helper offers its core to others before it sleeps: about a millisecond.
_IDLE_YIELDS = 3000
# How long the caller polls for the last pieces before it starts to offer its core.
_EAGER_POLLS = 200_000

# The words of the board that a job is posted on. Those that threads poll have their own cache lines.
_UNCLAIMED, _UNFINISHED, _HELPERS, _FUNCTION, _PIECES, _ARGUMENTS, _BOARD_WORDS = 0, 16, 32, 48, 49, 50, 96

_WORDS = types.CPointer(types.int64)
_PIECE_SIGNATURE = types.none(types.int64, types.int64, _WORDS)


def _emit_call(builder: Any, function: Any, piece: Any, board: Any) -> None:
    word = piece.type
    kind = ir.FunctionType(ir.VoidType(), [word, word, board.type])
    pieces, arguments = (
        builder.load(builder.gep(board, [word(_PIECES)])),
        builder.gep(board, [word(_ARGUMENTS)]),
    )
    builder.call(builder.inttoptr(function, kind.as_pointer()), [piece, pieces, arguments])


_call = instruction(types.none(types.int64, types.int64, _WORDS), _emit_call)
_load = instruction(types.int64(_WORDS), lambda builder, word: builder.load_atomic(word, "acquire", 8))
_swap, _subtract = (
    instruction(
        types.int64(_WORDS, types.int64),
        lambda builder, word, value, name=name: builder.atomic_rmw(name, word, value, "acq_rel"),
    )
    for name in ("xchg", "sub")
)
_yield_core = types.ExternalFunction("sched_yield", types.intc())


@helper
def _run_pieces(board: Pointer) -> bool:
    """Returns whether there were any. A job is read only after a claim, which keeps it on the board."""
    worked = False
    while _load(at(board, _UNCLAIMED)) > 0:
        unclaimed = _subtract(at(board, _UNCLAIMED), 1)
        if unclaimed > 0:
            _call(board[_FUNCTION], unclaimed - 1, board)
            _subtract(at(board, _UNFINISHED), 1)
            worked = True
    return worked


@kernel
def _lead(address: int, helpers: int) -> None:
    board = int64s(address)
    _swap(at(board, _HELPERS), helpers)
    _swap(at(board, _UNFINISHED), board[_PIECES])
    _swap(at(board, _UNCLAIMED), board[_PIECES])
    _run_pieces(board)
    polls = 0
    while _load(at(board, _UNFINISHED)) > 0:
        polls += 1
        if polls > _EAGER_POLLS:
            _yield_core()


@kernel
def _help(address: int, index: int) -> None:
    board, idle = int64s(address), 0
    while idle < _IDLE_YIELDS and index < _load(at(board, _HELPERS)):
        idle = 0 if _run_pieces(board) else idle + 1
        _yield_core()


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._board = torch.zeros(_BOARD_WORDS, dtype=torch.int64, device="cpu")
        self._words = self._board.numpy().data
        self._lock = threading.Lock()
        self._awake: list[threading.Event] = []

    def run(self, threads: int, job: struct.Struct, *words: int) -> None:
        """`words` are the function, the number of pieces and the arguments."""
        with self._lock:
            job.pack_into(self._words, _FUNCTION * 8, *words)
            if words[1] > 1:
                self._wake(threads - 1)
            _lead(self._board.data_ptr(), threads - 1)

    def _wake(self, helpers: int) -> None:
        while len(self._awake) < helpers:
            # Compiles, so that no helper is ever stopped inside the compiler by an exit or a fork.
            _help(self._board.data_ptr(), sys.maxsize)
            awake = threading.Event()
            arguments = (len(self._awake), awake)
            threading.Thread(target=self._serve, args=arguments, name="samebits-cpu", daemon=True).start()
            self._awake.append(awake)
        for awake in self._awake[:helpers]:
            if not awake.is_set():
                awake.set()

    def _serve(self, index: int, awake: threading.Event) -> None:
        while awake.wait():
            _help(self._board.data_ptr(), index)
            awake.clear()

    def park(self) -> None:
        """Get the helpers out of compiled code, before the interpreter frees it."""
        self._words[_HELPERS] = 0
        while any(awake.is_set() for awake in self._awake):
            time.sleep(0.001)


_pool = _Pool()
atexit.register(_pool.park)
os.register_at_fork(after_in_child=_pool.reset)


class ParallelKernel:
    """Runs the helper `share(piece, pieces, *arguments)`, whose arguments are integers, for every piece."""

    def __init__(self, share: Callable[..., None]) -> None:
        self._share = share
        self._count = len(inspect.signature(share).parameters) - 2
        self._job = struct.Struct(f"{2 + self._count}q")

    @functools.cached_property
    def _callback(self) -> Any:
        share, count = self._share, self._count

        def run_piece(piece: int, pieces: int, arguments: Pointer) -> None:
            share(piece, pieces, *load_tuple(arguments, count))

        return compile_callback(run_piece, share.__name__, _PIECE_SIGNATURE)

    def __call__(self, products: int, *arguments: int) -> None:
        """`products` estimates the work. It decides the number of pieces, and nothing else."""
        threads = torch.get_num_threads()
        pieces = min(products // _PRODUCTS_PER_PIECE + 1, threads * _PIECES_PER_THREAD) if threads > 1 else 1
        _pool.run(threads, self._job, self._callback.address, pieces, *arguments)
