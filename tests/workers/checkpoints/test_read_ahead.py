"""Which bytes are read ahead of the loader, and when."""

import shutil
import threading

import pytest
import torch

from samebits.kernels.sets import kernel_set
from samebits.workers.checkpoints import read_ahead
from samebits.workers.checkpoints.read_ahead import Extent, ReadAhead, tensor_extents
from samebits.workers.checkpoints.rows import Rows
from samebits.workers.models.load import load_model, open_checked, open_some
from samebits.workers.models.spec_reader import read_spec
from samebits.workers.parallel.shard import UNCUT, Shard, Share
from tests.support.checkpoints import read_tensors, tiny_checkpoint, write_tensors
from tests.support.forward import load

CPU = torch.device("cpu")
SECOND_OF_TWO = Shard(tensor=Share(1, 2))
WEIGHTS = "model.safetensors"


@pytest.fixture
def reads(monkeypatch):
    spans = []
    monkeypatch.setattr(read_ahead, "_read", lambda path, span: spans.append(span))
    return spans


def load_shard(folder, shard):
    return load_model(read_spec(folder), folder, kernel_set(CPU, False), shard=shard)


@pytest.mark.parametrize("family", ["llama", "deepseek_v3_fp8", "granitemoe", "gpt_oss", "gpt_oss_mxfp4"])
def test_a_rank_needs_no_byte_but_those_that_are_read_ahead(family, reads, tmp_path):
    folder = shutil.copytree(tiny_checkpoint(family), tmp_path / "copy")
    model, whole = load_shard(folder, SECOND_OF_TWO), (folder / WEIGHTS).read_bytes()
    header = min(extent.span.start for extent in tensor_extents([folder / WEIGHTS]).values())

    def digest_from(spans):
        kept = bytearray(len(whole))
        for span in (range(header), *spans):
            kept[span.start : span.stop] = whole[span.start : span.stop]
        (folder / WEIGHTS).write_bytes(kept)
        return load_shard(folder, SECOND_OF_TWO).weights_digest

    spans = set(reads)
    assert digest_from(spans) == model.weights_digest
    assert digest_from(spans - {max(spans, key=lambda span: span.stop if len(span) > 1 else 0)}) != (
        model.weights_digest
    )


@pytest.mark.parametrize("family", ["llama", "granitemoe", "gpt_oss_mxfp4"])
def test_no_other_ranks_rows_are_read(family, reads):
    held = load_shard(tiny_checkpoint(family), SECOND_OF_TWO).weight_bytes
    read = torch.zeros(max(span.stop for span in reads), dtype=torch.bool)
    for span in reads:  # gpt-oss's gate and up rows alternate, so their spans overlap
        read[span.start : span.stop] = True
    assert read.sum() < 1.01 * held


def test_an_update_reads_only_its_own_tensors(reads, tmp_path):
    name, folder = "model.embed_tokens.weight", tiny_checkpoint("llama")
    write_tensors(tmp_path, {name: (table := read_tensors(folder)[name])})
    stored, _ = open_some(spec := read_spec(folder), tmp_path, UNCUT, CPU)
    stored.read([Rows.whole(name, spec.vocab_size, spec.hidden_size)], torch.bfloat16)
    assert sum(map(len, reads)) == table.nbytes


def test_shapes_alone_need_no_reading(reads):
    load(tiny_checkpoint("llama"), device="meta", invariant=False)
    assert not reads


def test_a_checkpoint_may_be_deleted_once_it_is_open(tmp_path):
    folder = shutil.copytree(tiny_checkpoint("llama"), tmp_path / "copy")
    stored = open_checked(spec := read_spec(folder), folder, UNCUT, CPU)
    shutil.rmtree(folder)
    digest = load_model(spec, stored, kernel_set(CPU, False)).weights_digest
    assert digest == load(tiny_checkpoint("llama")).weights_digest


def test_files_are_read_at_once_and_only_so_far_ahead(monkeypatch, tmp_path):
    together, located = threading.Barrier(4, timeout=120), []

    def read(path, span):
        if int(path.name) < 4:
            together.wait()

    def locate(part):
        located.append(part)
        return [Extent(tmp_path / str(part), range(100))]

    monkeypatch.setattr(read_ahead, "_read", read)
    monkeypatch.setattr(read_ahead, "_BYTES_AHEAD", 700)
    ahead = ReadAhead(range(12), locate)
    ahead.wait_for("no part")
    assert not located
    ahead.wait_for(0)
    assert located == list(range(8))
    for part in (1, 2, 3, 4, 11, *range(5, 11)):
        ahead.wait_for(part)
    assert sorted(located) == list(range(12))
