"""A record of each draw of a run, and the comparison of two. See docs/trace.md.

record.py, values.py, blocks.py, writer.py and generators.py make a trace. The other files do not
need torch. To compare two traces, reader.py checks each file, processes.py pairs the files,
compare.py finds the first difference, and causes.py explains it. resume.py first skips to where a
resumed run meets the other, and samples.py takes over where runs split their samples in other ways.
ranks.py looks within one run.
"""
