"""Sphinx's settings."""

project = "fastnorm"
extensions = ["sphinx.ext.autodoc", "sphinx.ext.doctest", "sphinx.ext.napoleon"]
# The benchmarks write fragments there, which pages include.
exclude_patterns = ["results"]
default_role = "literal"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
# A docstring's parameters and result are shown as it lists them, each beside its type.
napoleon_use_param = napoleon_use_rtype = False
doctest_global_setup = "import numpy as np\nimport fastnorm as fn"
html_theme_options = {"page_width": "1300px", "description": "A fast CPU runtime for ONNX, PyTorch and NumPy"}
html_show_copyright = False
