"""The constants of docs/internals/arithmetic.md, for CPU and GPU kernels alike. Changing one changes bits."""

# Any change of bits is a new version, and the old ones must stay replayable.
VERSION = 1
NAME = f"samebits-{VERSION}"

# Dot product.
DOT_GROUP = 16
DOT_BITS = 25
DOT_MIN_EXPONENT = -133

# Block-FP8 weights have one scale for this many columns.
FP8_BLOCK = 128
# MXFP4 weights have one power of two for this many columns.
MXFP4_BLOCK = 32

# Each of these is rounded to fp32 where it is used.
LOG2_E = 1.4426950408889634
ROUNDER = 12582912.0  # 1.5 * 2^23: adding it leaves the nearest integer in the low mantissa bits
EXP2_MIN = -127.0
EXP2_MAX = 126.0
# Minimax coefficients of r, r^2, ... for 2^r - 1 on [-1/2, 1/2].
EXP2_COARSE = (0.6932829, 0.24221097, 0.055008933)
EXP2_FINE = (0.6931472, 0.24022648, 0.055503324, 0.009618437, 0.0013398875, 0.00015353362)

# Attention.
KEY_TILE = 64
KEY_CHUNK = 512
LOWEST_SCORE = -(2.0**127)

# GELU's tanh form, as the sigmoid of x * (GELU_LINEAR + GELU_CUBIC * x^2).
GELU_LINEAR = 1.5957691216057308
GELU_CUBIC = 0.07135481627260025

# The gated delta rule. Its state advances this many positions at a time.
DELTA_SPAN = 16
L2_EPSILON = 1e-6
# Decays are added as integers: -log2(decay), at most MAX_HALVINGS, with this many bits after the point.
DECAY_BITS = 32
MAX_HALVINGS = 127.0
# Coefficients of u, u^3, ... for log2((1 + u) / (1 - u)).
LOG2_SERIES = tuple(2 * LOG2_E / power for power in range(1, 14, 2))

# Keeps a router's normaliser above zero.
ROUTER_EPSILON = 1e-20

# Sampling. The logarithm works in fp64.
WEIGHT_BITS = 40
MAX_VOCABULARY = 1 << (62 - WEIGHT_BITS)
LN_2 = 0.6931471805599453
SQRT_2 = 1.4142135623730951
LOG_TERMS = 7
# SplitMix64, which gives the bits for another pick when top-p rejects one.
MIX_STEP = 0x9E3779B97F4A7C15
MIX_MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
