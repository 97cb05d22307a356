"""Sphinx's settings."""

project = "fastnorm"
extensions = ["sphinx.ext.autodoc", "sphinx.ext.doctest", "sphinx.ext.napoleon"]
# The benchmarks write fragments there, which pages include.
exclude_patterns = ["results"]
default_role = "literal"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
doctest_global_setup = "import numpy as np\nimport fastnorm as fn"
html_theme_options = {"page_width": "1300px"}
html_show_copyright = False
