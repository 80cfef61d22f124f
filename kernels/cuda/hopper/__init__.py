"""Gluon kernels for Hopper. Each has a portable twin in the folder above, and gives the same bits."""
