"""Runs the checks in order, and prints a row for each as it ends."""

from collections.abc import Awaitable, Callable

from samebits.deploy.smoke.capabilities import discover
from samebits.deploy.smoke.checks import Checks, Failed, Skipped, health
from samebits.deploy.smoke.endpoint import Endpoint, EndpointError, RefusedError

_ROW = "{:<26}  {:<6}  {}"


async def smoke(url: str, api_key: str | None, model: str | None, timeout: float) -> bool:
    async with Endpoint(url, api_key, timeout) as endpoint:
        _print_row("check", "result", "detail")
        try:
            seen = await health(endpoint)
            capabilities = await discover(endpoint, model)
        except EndpointError as error:
            _print_row("health", "FAIL", str(error))
            print(f"\nFAILED: {endpoint.root} does not answer, so nothing was compared.")
            return False
        _print_row("health", "pass", f"{seen}; {capabilities.model or 'it'} answers at {capabilities.route}")
        checks = Checks(capabilities)
        compared = [await _run(name, check) for name, check in checks.comparisons().items()]
        results = ["pass", *compared, await _run("routing", checks.routing)]
    tally = f"{results.count('pass')} passed, {results.count('FAIL')} failed, {results.count('skip')} skipped"
    if "FAIL" in results:
        print(f"\nFAILED: {tally}.")
    elif "pass" not in compared:
        print(f"\nFAILED: nothing could be compared ({tally}).")
    else:
        print(f"\nOK: {tally}.")
        return True
    return False


async def _run(name: str, check: Callable[[], Awaitable[str]]) -> str:
    try:
        result, detail = "pass", await check()
    except (Skipped, RefusedError) as reason:
        result, detail = "skip", str(reason)
    except (Failed, EndpointError) as fault:
        result, detail = "FAIL", str(fault)
    _print_row(name, result, detail)
    return result


def _print_row(*cells: str) -> None:
    print(_ROW.format(*cells), flush=True)
