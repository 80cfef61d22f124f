import logging
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from samebits.errors import StartupError
from samebits.kernels.attention.base import AttentionShape
from samebits.kernels.backends import selector
from samebits.kernels.backends.selector import select
from samebits.kernels.backends.table import BACKENDS, describe_sizes

HEADS = AttentionShape(layers=1, heads=32, kv_heads=8, head_size=128, scale=1)
LATENT = AttentionShape(layers=1, heads=16, kv_heads=1, head_size=64, scale=1, latent_size=512)


@pytest.fixture(autouse=True)
def flashinfer(monkeypatch):
    """Sets the installed version of FlashInfer."""

    def install(version):
        monkeypatch.setattr(selector, "_flashinfer_version", lambda: version)

    install("0.6.14")
    return install


def notes(selection, level):
    return [text for noted_level, text in selection.notes if noted_level == level]


def assert_refused(arguments, *phrases):
    with pytest.raises(StartupError) as refusal:
        select(*arguments)
    for phrase in phrases:
        assert phrase in str(refusal.value)


@pytest.mark.parametrize(
    ("shape", "device", "invariant", "name", "block_size"),
    [
        (HEADS, "cuda", True, "TRITON_ATTN", 64),
        (HEADS, "cuda", False, "FLASHINFER", 16),
        (replace(HEADS, head_size=80), "cuda", False, "TRITON_ATTN", 64),
        (LATENT, "cuda", True, "TRITON_MLA", 64),
        (LATENT, "cuda", False, "TRITON_MLA", 64),
        (replace(HEADS, head_size=6), "cpu", True, "CPU_ATTN", 16),
        (HEADS, "cpu", False, "CPU_ATTN", 16),
        (LATENT, "cpu", True, "CPU_MLA", 16),
    ],
)
def test_neither_gives_the_best_with_its_preferred_block_size(shape, device, invariant, name, block_size):
    selection = select(shape, device, invariant, None, None)
    assert (selection.name, selection.block_size) == (name, block_size)
    assert selection.notes == (
        (logging.INFO, f"Attention backend {name}, with its preferred block size {block_size}."),
    )
    assert (selection.decode_differs, selection.fingerprint_parts()) == (False, ())


def test_a_backend_gets_its_preferred_block_size():
    selection = select(HEADS, "cuda", False, "triton_attn", None)
    assert (selection.name, selection.block_size) == ("TRITON_ATTN", 64)
    assert "preferred block size 64" in notes(selection, logging.INFO)[0]


@pytest.mark.parametrize(
    ("device", "invariant", "block_size", "name"),
    [("cuda", True, 128, "TRITON_ATTN"), ("cuda", False, 32, "FLASHINFER"), ("cpu", True, 1, "CPU_ATTN")],
)
def test_a_block_size_that_the_best_takes(device, invariant, block_size, name):
    selection = select(HEADS, device, invariant, None, block_size)
    assert (selection.name, selection.block_size) == (name, block_size)
    assert not notes(selection, logging.WARNING)


def test_a_block_size_that_passes_over_a_better_backend_warns():
    selection = select(HEADS, "cuda", False, None, 128)
    assert (selection.name, selection.block_size) == ("TRITON_ATTN", 128)
    [warning] = notes(selection, logging.WARNING)
    assert "FLASHINFER does not take block size 128" in warning


def test_a_block_size_that_none_takes_gives_every_reason():
    assert_refused(
        (HEADS, "cuda", True, None, 24),
        "FLASHINFER is not invariant",
        "TRITON_ATTN does not take block size 24 (only 16, 32, 64, 128, 256)",
        "--block-size",
    )


def test_both_are_obeyed_or_refused():
    selection = select(HEADS, "cuda", False, "TRITON_ATTN", 16)
    assert (selection.name, selection.block_size) == ("TRITON_ATTN", 16)
    assert_refused((HEADS, "cuda", False, "FLASHINFER", 128), "FLASHINFER does not take block size 128")


def test_a_backend_that_is_not_invariant_is_refused_under_invariance(flashinfer):
    for version in ("0.6.14", None):
        flashinfer(version)
        assert_refused((HEADS, "cuda", True, "FLASHINFER", None), "--no-invariant", "are: TRITON_ATTN.")


@pytest.mark.parametrize(
    ("shape", "device", "name", "phrases"),
    [
        (HEADS, "cuda", "XFORMERS", ["is unknown", "without MLA on device cuda", "are: TRITON_ATTN."]),
        (HEADS, "cpu", "FLASH_ATTN", ["runs on cuda only", "without MLA on device cpu", "are: CPU_ATTN."]),
        (HEADS, "cpu", "CPU_MLA", ["is for models with MLA", "without MLA on device cpu", "are: CPU_ATTN."]),
        (LATENT, "cuda", "TRITON_ATTN", ["with MLA on device cuda", "are: TRITON_MLA, FLASHINFER_MLA."]),
        (replace(LATENT, latent_size=128), "cuda", "FLASHINFER_MLA", ["latent size 128", "are: TRITON_MLA."]),
        (replace(LATENT, head_size=8), "cuda", None, ["rotary size 8 (only 16, 32, 64)", "--device cpu"]),
        (replace(HEADS, head_size=72), "cuda", None, ["head size 72", "multiples of 16 from 32 to 512"]),
    ],
)
def test_a_backend_that_is_wrong_for_the_device_or_model(shape, device, name, phrases):
    assert_refused((shape, device, True, name, None), *phrases)


@pytest.mark.parametrize(
    ("shape", "alias", "name"),
    [(HEADS, "FLASH_ATTN", "TRITON_ATTN"), (LATENT, "FLASH_ATTN_MLA", "TRITON_MLA")],
)
def test_flash_attention_names_the_triton_backends(shape, alias, name):
    selection = select(shape, "cuda", True, alias, None)
    assert selection.name == name
    assert f"{alias} is served by {name}." in notes(selection, logging.INFO)


def test_without_flashinfer(flashinfer):
    flashinfer(None)
    selection = select(HEADS, "cuda", False, None, None)
    assert (selection.name, notes(selection, logging.WARNING)) == ("TRITON_ATTN", [])
    assert_refused((HEADS, "cuda", False, "FLASHINFER", None), "pip install 'samebits[flashinfer]'")
    assert_refused((LATENT, "cuda", True, "FLASHINFER_MLA", None), "not installed", "are: TRITON_MLA.")


def test_the_narrower_tier_warns_once_and_widens_the_fingerprint(monkeypatch, flashinfer):
    def parts(gpu="H100", heads=16, version="0.6.14"):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: gpu)
        flashinfer(version)
        selection = select(replace(LATENT, heads=heads), "cuda", True, "FLASHINFER_MLA", None)
        assert selection.decode_differs
        assert len(notes(selection, logging.WARNING)) == 1
        return selection.fingerprint_parts()

    assert len({parts(), parts(), parts(gpu="H200"), parts(heads=8), parts(version="0.7.0")}) == 4


def test_without_invariance_no_tier_applies():
    selection = select(LATENT, "cuda", False, "FLASHINFER_MLA", None)
    assert (selection.decode_differs, notes(selection, logging.WARNING)) == (False, [])


def test_selecting_imports_nothing_heavy():
    script = """
import sys, types
from samebits.kernels.backends.selector import select
shape = types.SimpleNamespace(uses_mla=False, head_size=128, window=0, sinks=False, shares_pool=False)
select(shape, "cuda", False, None, None)
print(sorted({"flashinfer", "numba", "torch", "triton"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_the_docs_show_the_table():
    def row(backend):
        sizes = describe_sizes(backend.head_sizes)
        if backend.uses_mla:
            sizes = f"latent {describe_sizes(backend.latent_sizes)}; rotary {sizes}"
        cells = (
            f"`{backend.name}`",
            backend.device_type,
            "yes" if backend.uses_mla else "no",
            sizes,
            describe_sizes(backend.block_sizes),
            str(backend.preferred_block_size),
            backend.tier.value,
        )
        return f"| {' | '.join(cells)} |\n"

    page = (Path(__file__).parents[3] / "docs" / "reference" / "backends.md").read_text(encoding="utf-8")
    assert f"---|\n{''.join(map(row, BACKENDS))}\n" in page
