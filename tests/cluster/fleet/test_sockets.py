import asyncio
from contextlib import closing
from dataclasses import replace

import pytest
import zmq

from samebits.cluster.fleet import sockets
from samebits.cluster.routing import wire
from samebits.errors import StartupError
from samebits.workers.messages import Request, Sampling
from samebits.workers.orders import Abort, Add


def test_only_a_rank_with_the_groups_key_is_heard(monkeypatch):
    async def converse():
        with closing(sockets.FrontSockets("127.0.0.1")) as front:
            welcome = asyncio.create_task(front.welcome(1))
            public_key, secret_key = zmq.curve_keypair()
            wrong_key = replace(front.credentials, public_key=public_key, secret_key=secret_key)
            with monkeypatch.context() as patch, pytest.raises(StartupError, match="cannot reach the front"):
                patch.setattr(sockets, "_WELCOME_SECONDS", 0.5)
                await asyncio.to_thread(sockets.RankSockets, wrong_key, 0)
            with zmq.Context() as context, context.socket(zmq.PUSH) as keyless:
                keyless.linger = 0
                keyless.connect(front.credentials.reports)
                keyless.send(wire.encode(wire.Failed(0, "without a key")))
                await asyncio.sleep(0.2)
            assert not welcome.done()

            rank = await asyncio.to_thread(sockets.RankSockets, front.credentials, 0)
            rank.send(heartbeat := wire.Heartbeat(0, computing=True, advanced=False, stage="Starting."))
            assert list(await front.receive()) == [heartbeat]
            sampling = Sampling(max_tokens=3, seed=-(2**63), temperature=0.1, logit_bias=((4, -0.3),))
            orders = wire.Message([Add(Request(1, [2, 3], sampling, answered=(4,))), Abort(9)], number=1)
            front.send(0, orders)
            assert await asyncio.to_thread(rank.receive) == orders
        await asyncio.to_thread(rank.wait_until_broken)

    asyncio.run(converse())
