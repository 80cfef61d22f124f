"""The arithmetic on a CPU, compiled by numba."""
