"""The arithmetic on a GPU, in Triton."""
