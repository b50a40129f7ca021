"""Measures the statistical quality of the stream. docs/quality.md has the method and results."""
