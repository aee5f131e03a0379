"""The benchmark suite: `python -m benchmarks`. README.md in this folder describes its parts."""
