"""Sphinx's settings for the manual, which `python3 dev.py docs` builds.

The source folder is the repository's root, so that a relative link means the same on the site as
in a repository browser.
"""

import inspect
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from sphinx.application import Sphinx

import rl_core

project = html_title = "rl-core"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/**"]
exclude_patterns = [".*", "packages", "runs", "site", "tests"]
myst_heading_anchors = 3
smartquotes = False  # docstrings quote the values of options, which readers copy

# A class shows the members that it inherits from our own classes, many of which are private.
autodoc_default_options = {"members": True, "inherited-members": True}
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
add_module_names = False
default_role = "code"
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_static_path = ["site.css"]
html_css_files = ["site.css"]
html_show_copyright = html_copy_source = False

SIDEBAR = {
    "Guides": "training robots multi-agent language-models agents plugins tutorial porting",
    "Reference": "recipes environments algorithms runs metrics performance large-models search "
    "reference api/README",
    "Project": "benchmarks architecture ../CHANGELOG ../CONTRIBUTING",
}


def add_navigation(app: Sphinx, page: str, source: list[str]) -> None:
    """Give the two index pages their tables of contents, which would clutter plain Markdown."""
    toctree = "\n```{{toctree}}\n:hidden:\n{}\n```\n"
    if page == root_doc:
        for caption, names in SIDEBAR.items():
            entries = [f"docs/{name}" for name in names.split()]
            source[0] += toctree.format("\n".join([f":caption: {caption}", *entries]))
    elif page == "docs/api/README":
        source[0] += toctree.format("\n".join(re.findall(r"\((\w+)\.rst\)", source[0])))


def is_constructed(name: str, kind: type) -> bool:
    """Whether users call this class, as they do not call a protocol."""
    return not (getattr(kind, "_is_protocol", False) or name.startswith("rl_core.optional."))


def show_inherited_options(
    app: Sphinx, what: str, name: str, target: Any, *_: Any
) -> tuple[str, None] | None:
    """Spell out the options that a class's `**options` stands for, as `rl-core describe` does."""
    if what != "class":
        return None
    if not is_constructed(name, target):
        return "", None
    given = inspect.signature(target).parameters.values()
    listed = [each for each in given if each.name != "self" and each.kind is not each.VAR_KEYWORD]
    inherited = [
        inspect.Parameter(option.name, inspect.Parameter.KEYWORD_ONLY, default=option.default)
        for option in dict(rl_core.Options(target)).values()
        if option.name not in {each.name for each in listed}
    ]
    listed += inherited or [each for each in given if each.kind is each.VAR_KEYWORD]
    text = str(inspect.Signature([each.replace(annotation=each.empty) for each in listed]))
    return re.sub(r"<class '[\w.]*?(\w+)'>", r"\1", re.sub(r"<[^>]* at 0x\w+>", "...", text)), None


def complete_docstring(
    app: Sphinx, what: str, name: str, target: Any, _: Any, lines: list[str]
) -> None:
    """Describe inherited options, and escape what reStructuredText would misread."""
    if what == "class" and is_constructed(name, target):
        described = re.findall(r"(?m)^:param (\w+):", "\n".join(lines))
        for option in dict(rl_core.Options(target)).values():
            if option.doc and option.name not in described:
                lines += ["", f":param {option.name}: {' '.join(option.doc.split())}", ""]
    for index, line in enumerate(lines):  # as in the pattern "*.bias", or the `n`th row
        lines[index] = re.sub(r"(`\w+`)(?=\w)", r"\1\\ ", line.replace('"*', r'"\*'))


def skip_foreign_member(app: Sphinx, what: str, name: str, member: Any, *_: Any) -> bool | None:
    """Leave out what a class inherits from torch or the standard library."""
    if what != "class":
        return None
    function = getattr(member, "fget", member)
    if inspect.isroutine(function):
        return None if str(getattr(function, "__module__", "")).startswith("rl_") else True
    return True if hasattr(torch.nn.Module, name) or hasattr(BaseException, name) else None


def add_index_page(app: Sphinx, error: Exception | None) -> None:
    if error is None:
        shutil.copy(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_navigation)
    app.connect("autodoc-process-signature", show_inherited_options)
    app.connect("autodoc-process-docstring", complete_docstring)
    app.connect("autodoc-skip-member", skip_foreign_member)
    app.connect("build-finished", add_index_page)
