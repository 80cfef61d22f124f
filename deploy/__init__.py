"""The ways in: the command line, `LLM`, Ray Serve, batches, replay and the benchmarks."""
