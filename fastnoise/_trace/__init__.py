"""A record of each draw of a run, and the comparison of two. docs/install.md gives the format.

files.py and compare.py do not need torch.
"""
