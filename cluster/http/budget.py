"""--max-front-memory: who may hold how much of it, and who waits. `costs` says what a request needs."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from samebits.cluster.http.errors import BusyError
from samebits.errors import RequestError

PATIENCE = 60.0  # seconds that a request waits for the memory to be read, parsed or tokenized
_PASS_SECONDS = 0.02  # a pass looks at every waiter, so one serves for many releases


class MemoryBudget:
    """It belongs to one event loop.

    Answers leave a sixteenth of it to the requests that are being read, and large requests leave another
    to small ones. Large requests go in the order that they asked, and a small one may pass them.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self.waiting: dict[Account, _Wish] = {}
        self._next_pass: asyncio.TimerHandle | None = None

    def ceiling(self, size: int, lasting: bool) -> int:
        """How full the budget may be, once a request has `size` of it."""
        return self.limit - (lasting + self._large(size)) * (self.limit // 16)

    def busy(self) -> BusyError:
        return BusyError(
            f"Open requests hold {_mib(self.used)} of the server's {_mib(self.limit)} (--max-front-memory), "
            "which leaves no room for this one. Try again shortly."
        )

    def plan_pass(self) -> None:
        if self.waiting and self._next_pass is None:
            self._next_pass = asyncio.get_running_loop().call_later(_PASS_SECONDS, self._pass)

    def may_go(self, account: "Account", size: int, lasting: bool, queued: bool) -> bool:
        fits = self.used - account.size + size <= self.ceiling(size, lasting)
        return fits and not (queued and lasting and self._large(size))

    def _large(self, size: int) -> bool:
        return size > max(self.limit // 256, 2**19)

    def _pass(self) -> None:
        self._next_pass, queued = None, False
        for account, wish in list(self.waiting.items()):
            if wish.granted.done():  # it was cancelled, and has yet to wake
                del self.waiting[account]
            elif self.may_go(account, wish.size, wish.lasting, queued):
                account.resize(wish.size)
                self.waiting.pop(account).granted.set_result(True)
            else:
                queued = True
        if self.waiting:
            self._break_deadlock()

    def _break_deadlock(self) -> None:
        """Waiters hold their bodies. The first must fit once all who are not waiting have left."""
        (_, first), *others = self.waiting.items()
        excess = first.size + sum(account.size for account, _ in others)
        excess -= self.ceiling(first.size, first.lasting)
        for account, wish in sorted(others, key=lambda other: -other[0].size) if excess > 0 else ():
            del self.waiting[account]
            wish.granted.set_result(False)
            if (excess := excess - account.size) <= 0:
                return


class _Wish:
    def __init__(self, size: int, lasting: bool) -> None:
        self.size, self.lasting = size, lasting
        self.granted: asyncio.Future[bool] = asyncio.get_running_loop().create_future()


class Account:
    """One request's share. Each size is its whole share, and `advice` says what makes it smaller."""

    def __init__(self, budget: MemoryBudget) -> None:
        self.budget = budget
        self.size = 0
        self._users = 0

    @contextmanager
    def held(self) -> Iterator[None]:
        """The share is given back when the last holder leaves, which may be a thread that cannot stop."""
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self.resize(0)

    def resize(self, size: int) -> None:
        """Asks nobody."""
        if size < self.size:
            self.budget.plan_pass()
        self.budget.used += size - self.size
        self.size = size

    def take(self, size: int, advice: str, param: str | None = None) -> None:
        """Grows at once or not at all, for memory that cannot wait."""
        if size > self.size:
            self.check(size, self.budget.limit, advice, param)
            if self.budget.used - self.size + size > self.budget.limit:
                raise self.budget.busy()
            self.resize(size)

    async def wait_for(self, size: int, advice: str, param: str | None = None, lasting: bool = False) -> None:
        """What is `lasting` is for answers. It waits as long as it takes, as they do in a replica's queue."""
        budget = self.budget
        if size > self.size:
            self.check(size, budget.ceiling(size, lasting), advice, param)
        if size <= self.size or budget.may_go(self, size, lasting, bool(budget.waiting)):
            self.resize(size)
            return
        budget.waiting[self] = wish = _Wish(size, lasting)
        budget.plan_pass()
        try:
            if not await asyncio.wait_for(wish.granted, None if lasting else PATIENCE):
                raise budget.busy()
        except TimeoutError:
            raise budget.busy() from None
        finally:
            budget.waiting.pop(self, None)
            budget.plan_pass()

    def check(self, size: int, most: int, advice: str, param: str | None) -> None:
        if size > most:
            raise RequestError(
                f"This request needs {_mib(size)} of the server's memory, and one request may take "
                f"{_mib(most)}. {advice}, or raise --max-front-memory.",
                param,
            )


def _mib(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
