"""A program that compiles the grammar on its standard input, and prints what is wrong with it.

Some grammars make llguidance overflow its stack or take gigabytes, which no Python can catch. So each is
tried first in this process, with less of both than a replica has.
"""

import resource
import sys
import threading
from contextlib import suppress

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_STACK_BYTES = 1536 * 2**10  # a thread has 8 MiB by default, and 2 MiB under `ulimit -s unlimited`
_MEMORY_BYTES = 2 * 2**30


def _fault(grammar: str) -> str:
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()
    return matcher.get_error()


def _main() -> None:
    for kind, limit in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, _MEMORY_BYTES)):
        with suppress(ValueError, OSError):  # a lower limit is in force
            resource.setrlimit(kind, (limit, limit))
    grammar, faults = sys.stdin.read(), list[str]()
    threading.stack_size(_STACK_BYTES)
    check = threading.Thread(target=lambda: faults.append(_fault(grammar)))
    check.start()
    check.join()
    sys.stdout.buffer.write(faults[0].encode())


if __name__ == "__main__":
    _main()
