"""The arithmetic's page, word for word, in fractions and numpy scalars. It uses no kernel's code."""

import math
from fractions import Fraction

import numpy as np
import torch
from numpy import float32

LOG2E = float32(1.4426950408889634)
COARSE = (0.6932829, 0.24221097, 0.055008933)
FINE = (0.6931472, 0.24022648, 0.055503324, 0.009618437, 0.0013398875, 0.00015353362)


def _exponent(x):
    return max(math.frexp(x)[1] - 1, -126)


def _to_multiple(x, exponent, rounding=math.trunc):
    unit = Fraction(2) ** exponent
    return rounding(x / unit) * unit


def dot(a, b, s=0.0):
    a, b, s = [float(x) for x in a], [float(x) for x in b], float(s)
    for first in range(0, len(a), 16):
        pairs = list(zip(a[first : first + 16], b[first : first + 16], strict=True))
        non_finite = [term for term in (s, *(x * y for x, y in pairs)) if not math.isfinite(term)]
        if non_finite:
            s = sum(non_finite)
            continue
        terms = [(Fraction(x) * Fraction(y), _exponent(x) + _exponent(y)) for x, y in pairs if x and y]
        terms += [(Fraction(s), _exponent(s))] if s else []
        top = max([-133, *(exponent for _, exponent in terms)])
        total = sum(_to_multiple(term, top - 25) for term, _ in terms)
        if abs(total) >= 2**128:
            s = math.copysign(math.inf, total)
        else:
            s = float(_to_multiple(total, _exponent(total) - 23))
    return float32(s)


def linear(x, weight):
    rows = weight.tolist()
    return torch.from_numpy(np.array([[dot(token, row) for row in rows] for token in x.tolist()]))


def bf16(x):
    return torch.tensor(x).bfloat16().float().numpy()


def fma(a, b, c):
    exact = Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c))
    return float32(_to_multiple(exact, _exponent(exact) - 23, round))


def exp2(x, form):
    x = np.fmax(x, float32(-127))
    t = x + float32(12582912)
    r = x - (t - float32(12582912))
    p = float32(form[-1])
    for c in (*form[-2::-1], 1):
        p = fma(p, r, float32(c))
    return np.uint32((int(p.view(np.uint32)) + (int(t.view(np.uint32)) << 23)) % 2**32).view(float32)


def log(z):
    m, e = math.frexp(float(z))
    m, e = m * 2, e - 1
    if m > 1.4142135623730951:
        m, e = m / 2, e + 1
    u = (m - 1) / (m + 1)
    p = 1 / 13
    for k in (11, 9, 7, 5, 3, 1):
        p = p * (u * u) + 1 / k
    return float32((e - 40) * 0.6931471805599453 + (2 * u) * p)


def tree(x):
    x = np.pad(x, (0, 2 ** (len(x) - 1).bit_length() - len(x)))
    while len(x) > 1:
        x = x[::2] + x[1::2]
    return x[0]


def rms(x, gain, epsilon):
    return (x * (1 / np.sqrt(tree(x * x) * float32(1 / len(x)) + float32(epsilon)))) * gain


def sigmoid_denominator(x, form):
    return 1 + exp2(np.fmin(x * -LOG2E, float32(126)), form)


def turn(x, cos, sin):
    low, high = np.split(x, 2)
    return np.concatenate([low * cos - high * sin, high * cos + low * sin])


def _chunk_state(query, keys, values):
    top, total, sums = float32(-(2.0**127)), float32(0), np.zeros(values.shape[1], float32)
    for first in range(0, len(keys), 64):
        scores = [dot(query, key) for key in keys[first : first + 64]]
        new = np.fmax.reduce([top, *scores])
        a = exp2(top - new, COARSE)
        p = bf16([exp2(score - new, COARSE) for score in scores])
        total = dot(p, np.ones_like(p), total * a)
        columns = values[first : first + 64].T
        sums = np.array([dot(p, column, old * a) for column, old in zip(columns, sums, strict=True)])
        top = new
    return top, total, sums


def attend(query, keys, values):
    """For the query at the last key's position."""
    chunks = [slice(first, first + 512) for first in range(0, len(keys), 512)]
    (top, total, sums), *others = (_chunk_state(query, keys[chunk], values[chunk]) for chunk in chunks)
    for other_top, other_total, other_sums in others:
        new = max(top, other_top)
        a, b = exp2(top - new, COARSE), exp2(other_top - new, COARSE)
        top, total, sums = new, total * a + other_total * b, sums * a + other_sums * b
    return bf16(sums * (1 / total))


def weights(z):
    return [int(exp2(x, FINE) * float32(2**40)) for x in (z - z.max()) * LOG2E]


def rank_order(values):
    return sorted(range(len(values)), key=lambda i: (-values[i], i))
