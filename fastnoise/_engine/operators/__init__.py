"""A draw as torch operators, for graphs: one makes a table of keys, and another fills from it.

A table has shape (*leading, 3), and its leading dimensions are the first of the tensor's: each of
those slices is a draw of its own. That covers lists of generators, and vmap.

Exported graphs hold these operators' names and schemas, so a schema may only gain arguments that
have defaults.
"""
