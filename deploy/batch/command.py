"""`samebits run-batch`: everything that can be refused is, before the model loads."""

import asyncio
import hashlib
import json
import logging
import signal
from contextlib import suppress
from pathlib import Path

from samebits.cluster.options.combined import OPTIONS, Options
from samebits.cluster.receipts.receipt import why_no_receipts
from samebits.deploy.batch.job import Job, open_job
from samebits.deploy.batch.json_lines import Json
from samebits.errors import SamebitsError

logger = logging.getLogger(__name__)

_SETTINGS = sorted(name for name, option in OPTIONS.items() if option.batch_setting)
_LONGEST_SETTING = 100


def run_batch(options: Options, source: Path, target: Path, *, receipts: bool = False) -> int:
    options.fleet.refuse_cross_check()
    added = {"return_receipt": True} if receipts else {}  # to each body
    with open_job(source, target, settings_of(options) | added) as job:
        if job.answered:
            logger.info("%s has %d of the %d answers already.", target, job.answered, job.lines)
        if job.failed < job.lines:  # even with nothing missing: the answers may be another model's
            try:
                _answer(job, options, added)
            except (asyncio.CancelledError, KeyboardInterrupt):
                logger.warning("Stopped with %d lines missing. Run the same command to finish.", job.missing)
                return 130
        job.finish()
    logger.info("%s has %d answers and %d error lines.", target, job.answered, job.failed)
    return 1 if job.failed else 0


def settings_of(options: Options) -> Json:
    """Only those that are not at their default, so that a release with a new one still resumes a file."""
    given = vars(options.engine) | vars(options.front) | vars(options.fleet)
    settings = {name: given[name] for name in _SETTINGS if given[name] != OPTIONS[name].default_value()}
    with suppress(KeyError, OSError, ValueError):  # a template's file counts by what it holds
        settings["chat_template"] = Path(settings["chat_template"]).read_text("utf-8")
    for name, value in settings.items():
        text = json.dumps(value, default=str, sort_keys=True)
        short = len(text) <= _LONGEST_SETTING
        settings[name] = json.loads(text) if short else hashlib.sha256(text.encode()).hexdigest()[:32]
    if not options.engine.invariant:  # there is no fingerprint to tell models apart
        settings |= {"model": options.engine.model, "load_format": options.engine.load_format}
        settings |= {"revision": options.engine.revision} if options.engine.revision else {}
    return settings


def _answer(job: Job, options: Options, added: Json) -> None:
    import uvloop  # Ray and the front take seconds to import, which a refused file need not wait for

    from samebits.cluster.http.direct import answer_body
    from samebits.cluster.launch import open_frontend, prepare
    from samebits.cluster.runtime.connection import connected_ray

    async def run() -> None:
        task = asyncio.current_task()
        assert task is not None
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
        async with open_frontend(prepared) as frontend:
            if added and (why := why_no_receipts(frontend.router.info)):
                raise SamebitsError(f"{why} Leave out that flag, or --return-receipts.")
            # Twice what the replicas run at once, so that no step waits for a line to be tokenized.
            at_once = 2 * options.engine.max_num_seqs * options.engine.data_parallel_size
            await job.run(
                lambda url, body: answer_body(frontend, url, body | added),
                frontend.router.info.fingerprint,
                at_once,
            )

    prepared = prepare(options)
    with connected_ray(options.fleet.ray_address):
        uvloop.run(run())
