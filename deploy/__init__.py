"""The ways in: the command line, `LLM` and the benchmarks."""
