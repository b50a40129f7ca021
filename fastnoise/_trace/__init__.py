"""A record of each draw of a run, and the comparison of two. See docs/trace.md.

record.py, values.py, writer.py and generators.py make a trace. To compare two, reader.py checks
each file, processes.py pairs the files, compare.py finds the first difference, and causes.py
explains it. Those four and files.py do not need torch.
"""
