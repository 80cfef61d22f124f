"""Ranks in plain processes, driven as a front would drive them. They serve one layout after another."""

import faulthandler
import multiprocessing
import os
import signal
import socket
import time
import traceback
from contextlib import closing, contextmanager, suppress

import torch

from samebits.errors import StartupError
from samebits.workers.config import EngineConfig
from samebits.workers.engine import Engine
from samebits.workers.messages import Request
from samebits.workers.parallel.rank_info import RankInfo
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engine import SMALL, Answer

# A stuck test must not hold a GPU for long.
PATIENCE = 100 if torch.cuda.is_available() else 240


class RankPool:
    def __init__(self):
        self.processes, self.pipes = [], []

    def hire(self, count):
        context = multiprocessing.get_context("spawn")
        while len(self.processes) < count:
            ours, theirs = context.Pipe()
            self.processes.append(context.Process(target=_work, args=(theirs,), daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def dismiss(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.pipes = [], []

    def start(self, family, *, tp=1, dp=1, around=None, by_rank=None, **options):
        """Each rank's EngineInfo or StartupError. `by_rank` gives some ranks other options.

        A rank runs inside the context manager `around()`, which gives a function that is called with its
        engine. What that returns is sent back once the engine has served.
        """
        self.hire(tp * dp)
        defaults = SMALL | {"model": str(tiny_checkpoint(family)), "device": "cpu", "max_model_len": 256}
        layout = {"tensor_parallel_size": tp, "data_parallel_size": dp, "enable_expert_parallel": dp > 1}
        options = defaults | layout | options
        # Bound but not listening, the port is given to nobody else, and rank 0 can still listen on it.
        with socket.socket() as placeholder:
            placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            placeholder.bind(("127.0.0.1", 0))
            address = placeholder.getsockname()
            for rank, pipe in enumerate(self.pipes[: tp * dp]):
                config = EngineConfig(**options | (by_rank or {}).get(rank, {}))
                pipe.send((config, RankInfo(*divmod(rank, tp), *address, config.device == "cuda"), around))
            return [self.receive(rank) for rank in range(tp * dp)]

    def receive(self, rank):
        if self.pipes[rank].poll(PATIENCE):
            message = self.pipes[rank].recv()
            if not isinstance(message, _Crash):
                return message
            report = [f"Rank {rank} crashed.", message]
        else:
            report = [f"Rank {rank} is stuck."]
            for process in self.processes:
                if process.is_alive():
                    os.kill(process.pid, signal.SIGUSR1)  # prints where it is
                    time.sleep(0.2)
        for pipe in self.pipes:
            with suppress(EOFError, OSError):
                report += [str(pipe.recv())] if pipe.poll(0.2) else []
        self.dismiss()
        raise AssertionError("\n".join(report))

    @contextmanager
    def serving(self, family, *, tp=1, dp=1, **options):
        try:
            infos = self.start(family, tp=tp, dp=dp, **options)
            assert not any(isinstance(info, StartupError) for info in infos), infos
            yield (front := Front(self, infos, tp))
            for leader in front.leaders:
                self.pipes[leader].send(None)
            front.stats, front.findings = zip(*map(self.receive, range(tp * dp)), strict=True)
        except BaseException:
            self.dismiss()
            raise


class Front:
    """Once the ranks have closed, it has each one's `stats` and `findings`."""

    def __init__(self, rank_pool, infos, tp):
        self.infos = infos
        self.leaders = range(0, len(infos), tp)
        self.pids = [process.pid for process in rank_pool.processes[: len(infos)]]
        self._rank_pool = rank_pool
        self._number = 0

    def run(self, *scripts):
        """Each replica's answers. Its script is requests, or (step, order) pairs that wait for that step."""
        self._number += 1
        scripts = [*scripts, *[[]] * (len(self.leaders) - len(scripts))]
        for leader, script in zip(self.leaders, scripts, strict=True):
            timed = [(0, entry) if isinstance(entry, Request) else entry for entry in script]
            self._rank_pool.pipes[leader].send((self._number, timed))
        return [self._rank_pool.receive(leader) for leader in self.leaders]


class _Crash(str):
    pass


@contextmanager
def _plainly():
    yield lambda engine: None


def _work(pipe):
    faulthandler.register(signal.SIGUSR1)
    torch.set_num_threads(1)
    while True:
        config, rank_info, around = pipe.recv()
        try:
            with (around or _plainly)() as prepare, closing(Engine(config, rank_info)) as engine:
                findings = prepare(engine)
                pipe.send(engine.info)
                if rank_info.tp_rank:
                    engine.follow()
                else:
                    _lead(engine, pipe)
                stats = engine.stats
            pipe.send((stats, findings))
        except StartupError as error:
            pipe.send(error)
        except Exception:
            pipe.send(_Crash(traceback.format_exc()))
            return


def _lead(engine, pipe):
    while message := pipe.recv():
        number, script = message
        answers = {order.id: Answer() for _, order in script if isinstance(order, Request)}
        engine.heard(number)
        step = 0
        while True:
            for order in (order for due, order in script if due == step):
                if isinstance(order, Request):
                    engine.add(order)
                else:
                    engine.abort(order)
            if not engine.busy:
                break
            for update in engine.step():
                answers[update.id].take(update)
            step += 1
        assert all(due <= step for due, _ in script), "the replicas slept before the script ended"
        pipe.send(list(answers.values()))
