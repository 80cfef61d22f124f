import numpy as np

from samebits.workers.execution.noise import noise


def documented(seed, choice, position):
    state = 0
    for word in (seed, choice, position):
        state = (state + (word + 1) * 0x9E3779B97F4A7C15) % 2**64
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        state ^= state >> 31
    return state >> 1


def stream(seed, choice, length=4096):
    return noise([seed] * length, [choice] * length, range(length))


def test_noise_is_what_the_docs_define():
    cases = [(0, 0, 1), (42, 3, 1000), (-1, 0, 5), (2**63 - 1, 127, 2**31 - 1), (-(2**63), 1, 1)]
    assert noise(*zip(*cases, strict=True)).tolist() == [documented(*case) for case in cases]


def test_neighbouring_streams_are_unrelated():
    streams = np.array([stream(seed, choice) for seed in (-1, 0, 7, 8, 9) for choice in range(4)])
    assert len(np.unique(streams)) == streams.size
    correlations = np.corrcoef(streams / 2**63) - np.eye(len(streams))
    assert np.abs(correlations).max() < 5 / np.sqrt(streams.shape[1])


def test_each_of_63_bits_is_fair():
    bits = stream(7, 0)[:, None] >> np.arange(64) & 1
    assert not bits[:, 63].any()
    assert np.abs(bits[:, :63].mean(0) - 0.5).max() < 2.5 / np.sqrt(len(bits))
