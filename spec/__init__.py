"""docs/stream.md as code: the NumPy reference, and the fitter of the tables.

The tests and the quality checks use it. It is not installed, and the package never imports it.
"""
