"""The Sphinx site. ``make docs`` builds it into out/docs, without using the network."""

from configparser import ConfigParser
from pathlib import Path

_setup = ConfigParser()
_setup.read(Path(__file__).parents[1] / "setup.cfg")

project = _setup["metadata"]["name"]
release = _setup["metadata"]["version"]

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx_copybutton"]
# The pages link to each other's headings as they do on GitHub.
myst_heading_anchors = 4
# Only dashes are changed, because the prime in s' is not a quotation mark.
smartquotes_action = "D"

add_module_names = False
autodoc_member_order = "bysource"
# Type aliases such as ArrayLike would be written out over several lines. The docstrings say what each argument takes.
autodoc_typehints = "none"
autodoc_preserve_defaults = True
toc_object_entries_show_parents = "hide"

html_theme = "sphinx_rtd_theme"
html_theme_options = {"navigation_depth": 3}
html_static_path = ["_static"]
html_css_files = ["theme-fixes.css"]
html_show_copyright = False
html_copy_source = False


def link_outside_pages(app, name, source):
    """The README and the changelog are pages of the site. Any other file outside docs/ is offered as a download."""
    text = source[0].replace("](../README.md", "](index.md").replace("](../CHANGELOG.md", "](CHANGELOG.md")
    source[0] = text.replace("](../", "](path:../")


def setup(app):
    app.connect("source-read", link_outside_pages)
