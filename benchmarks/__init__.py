"""The benchmark suite: `python -m benchmarks`. docs/performance.md gives the method."""
