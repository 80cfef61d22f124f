"""Kernels for the traffic between ranks. They compute nothing."""
