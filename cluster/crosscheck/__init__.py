"""--cross-check: replicas recompute some of each other's answers, and one that is at fault is restarted."""
