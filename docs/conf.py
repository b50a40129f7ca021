"""Sphinx's settings for `make docs`."""

import fastnoise

project, release = "fastnoise", fastnoise.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc"]
html_theme, html_show_copyright = "nature", False
default_role = "literal"
myst_heading_anchors = 4
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
