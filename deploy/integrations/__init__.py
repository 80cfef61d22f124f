"""Trainers of other libraries, made to sample from samebits and to compute its bits."""
