"""The one way from an operation, tensors and a key to values. It starts in fill.py."""
