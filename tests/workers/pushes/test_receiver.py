"""From a trainer's store and broadcasts to files, without Ray."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from samebits.cluster.http.push_bodies import InitInfo, UpdateInfo
from samebits.errors import RequestError
from samebits.workers.pushes.handshake import read_unique_id
from samebits.workers.pushes.nccl import Nccl
from samebits.workers.pushes.protocol import broadcasts
from samebits.workers.pushes.receiver import Receiver
from tests.support.pushes.sitecustomize import SocketTransport
from tests.support.pushing import Trainer, UniqueId, announce, chunks_of

ID = bytes(range(128))
TENSORS = {
    "odd": torch.arange(7).bfloat16(),
    "fp8": torch.arange(3).to(torch.float8_e4m3fn),
    "empty": torch.zeros(0, 4),
    "matrix": torch.arange(60.0).view(6, 10).T,
    "scalar": torch.tensor(-0.0),
}


def sizes_of(pieces):
    return [each[-1].offset + each[-1].length for each in pieces]


def test_a_packed_stream_is_aligned_and_tensors_straddle_its_chunks():
    assert list(broadcasts([3, 0, 40, 9, 2], 47)) == [
        [(0, 0, 0, 3), (2, 0, 16, 16)],
        [(2, 16, 0, 24)],
        [(3, 0, 0, 9), (4, 0, 16, 2)],
    ]


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.integers(0, 100), max_size=8), st.none() | st.integers(16, 80))
def test_both_ends_cut_a_stream_alike(sizes, chunk_bytes):
    sent = chunks_of([torch.ones(size, dtype=torch.uint8) for size in sizes], chunk_bytes)
    assert sizes_of(broadcasts(sizes, chunk_bytes)) == list(map(len, sent))


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_the_id_is_read_from_its_pickle(protocol):
    assert read_unique_id(pickle.dumps(UniqueId.from_buffer_copy(ID), protocol)) == ID


def test_nothing_in_a_pickle_is_run(tmp_path):
    class Folder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    pickled = pickle.dumps([Folder(), ID])
    assert read_unique_id(pickled) == ID
    for other in (
        pickle.dumps(Folder()),
        pickle.dumps(ID[1:]),
        pickle.dumps([ID, ID[::-1]]),
        pickled[:-9],
        b"",
    ):
        with pytest.raises(RequestError, match="other than an NCCL id"):
            read_unique_id(other)
    assert not (tmp_path / "ran").exists()
    pickle.loads(pickled)
    assert (tmp_path / "ran").exists()


def connected(trainer):
    group = InitInfo(**trainer.init_info).group()
    with ThreadPoolExecutor() as pool:
        ranks = range(1, group.world_size)
        receivers = [pool.submit(Receiver, SocketTransport(), group, rank, 600) for rank in ranks]
        assert trainer.meet() == list(ranks)
        return [each.result() for each in receivers]


def receive(receiver, path):
    receiver.expect(path, UpdateInfo(**announce(TENSORS)).tensors())
    while receiver.receive(0):
        pass
    return receiver.finish_file()


def described(tensors):
    return {name: (x.dtype, x.shape, chunks_of([x], None)) for name, x in tensors.items()}


@pytest.mark.parametrize("chunk_bytes", [None, 16, 100, 2**30])
def test_each_node_writes_the_bytes_that_were_sent(chunk_bytes, tmp_path):
    with closing(Trainer(3, chunk_bytes)) as trainer:
        receivers = connected(trainer)
        trainer.send(TENSORS.values())
        for receiver in receivers:  # as on a shared disk
            assert receive(receiver, tmp_path / "0.safetensors") is None
            assert described(load_file(tmp_path / "0.safetensors")) == described(TENSORS)
    assert len(list(tmp_path.iterdir())) == 1


def test_a_receiver_that_cannot_write_stays_in_step(tmp_path):
    (tmp_path / "file").touch()
    with closing(Trainer(2, 64)) as trainer:
        [receiver] = connected(trainer)
        trainer.send(TENSORS.values())
        trainer.send(TENSORS.values())
        assert "cannot be written" in receive(receiver, tmp_path / "file" / "0.safetensors")
        assert receive(receiver, tmp_path / "1.safetensors") is None
    assert described(load_file(tmp_path / "1.safetensors")) == described(TENSORS)


def test_a_stream_that_is_cut_off_leaves_no_file_under_its_name(tmp_path):
    with closing(Trainer(2, 64)) as trainer:
        [receiver] = connected(trainer)
        trainer.send(TENSORS.values(), stop_after=2)
    with pytest.raises(RequestError, match="failed"):
        receive(receiver, tmp_path / "0.safetensors")
    assert not (tmp_path / "0.safetensors").exists()


def test_without_a_gpu_the_refusal_names_the_other_way(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RequestError, match="weight_dir"):
        Nccl()
