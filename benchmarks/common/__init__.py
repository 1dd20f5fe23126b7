"""What the benchmarks share: models, contenders, rank processes and reports."""
