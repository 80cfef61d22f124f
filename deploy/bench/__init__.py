"""`samebits bench`, and the other benchmarks."""
