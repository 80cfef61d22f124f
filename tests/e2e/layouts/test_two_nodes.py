"""One model across two Ray nodes that share no network stack."""

from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.engine import DENSE
from tests.support.layouts import Layout, check_bits, serve, smoke
from tests.support.live_streams import LONG, all_ready, disturb, read
from tests.support.namespaces import HEAD, OTHER, two_nodes
from tests.support.server import wait_for

pytest.importorskip("ray")

STREAM = LONG | {"max_tokens": 240}


def start(nodes, layout, *flags):
    inside = {"environment": nodes.environment, "prefix": nodes.inside(HEAD)}
    return nodes.reach(
        serve(tiny_checkpoint(DENSE), *layout.flags, "--replica-wait", "600", *flags, **inside)
    )


@pytest.mark.slow
def test_a_tp_group_spans_two_nodes_that_have_a_core_each():
    layout = Layout(tp=2)
    with two_nodes() as nodes, nodes.node(HEAD, 1), nodes.node(OTHER, 1), start(nodes, layout) as server:
        check_bits(server, tiny_checkpoint(DENSE), layout)
        workers = server.workers()
        assert {worker["node"] for worker in workers} == {HEAD, OTHER}
        assert len({Path(f"/proc/{worker['pid']}/ns/net").readlink() for worker in workers}) == 2
        assert smoke(server, nodes.inside(HEAD)).returncode == 0


@pytest.mark.slow
def test_a_tp_group_stays_on_one_node_when_it_fits():
    with (
        two_nodes() as nodes,
        nodes.node(HEAD, 1),
        nodes.node(OTHER, 2),
        start(nodes, Layout(tp=2)) as server,
    ):
        assert [worker["node"] for worker in server.ready().workers()] == [OTHER, OTHER]


@pytest.mark.slow
@pytest.mark.parametrize("layout", [Layout(dp=2, routing="spread"), Layout(tp=2)], ids=str)
@pytest.mark.parametrize("loss", ["killed", "unplugged"])
def test_a_stream_outlasts_the_loss_of_a_node(layout, loss):
    with two_nodes() as nodes, nodes.node(HEAD, 1), ExitStack() as other:
        other.enter_context(nodes.node(OTHER, 1))
        with start(nodes, layout, "--hang-timeout", "5") as server:
            expected = read(server.ready(), STREAM)
            # Idle replicas take new prompts in turn, and a prompt goes back to the replica that has it.
            request = STREAM
            if layout.dp > 1 and server.workers()[expected.rank]["node"] == HEAD:
                request = STREAM | {"cache_salt": "new"}

            def lose_the_node(holder):
                remote = [worker["pid"] for worker in server.workers() if worker["node"] == OTHER]
                assert set(remote) <= {process.pid for process in holder}
                if loss == "unplugged":
                    nodes.plug("down")
                    wait_for(lambda: "Restarting" in server.log, "the silence to be noticed")
                other.close()
                nodes.plug("up")
                if layout.dp == 1:  # the stream waits until a new node makes room for the group
                    other.enter_context(nodes.node(OTHER, 1))

            stream = disturb(server, request, "decode", lose_the_node)
            print(f"{layout}, a node {loss}: the longest pause was {stream.pause:.2f} s")
            assert stream.choices == expected.choices
            if layout.dp > 1:
                assert sorted(replica["state"] for replica in server.replicas()) == ["ready", "restarting"]
                other.enter_context(nodes.node(OTHER, 1))
            all_ready(server)
            assert {worker["node"] for worker in server.workers()} == {HEAD, OTHER}
