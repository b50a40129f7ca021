"""Measures the statistical quality of the stream. See docs/results/quality.md."""
