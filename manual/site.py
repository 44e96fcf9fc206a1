"""MkDocs hooks that bring the README, CONTRIBUTING and the examples into the site.

The pages link to those by their places in the repository, so that they also read well as plain files.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
LANGUAGES = {".py": "python", ".yaml": "yaml", ".toml": "toml", ".jinja": "jinja", ".sh": "sh"}
# The page of the site for each file or folder outside docs/.
OUTSIDE = {
    ROOT / "README.md": "index.md",
    ROOT / "CONTRIBUTING.md": "contributing.md",
    ROOT / "LICENSE": "license.md",
    **{path: f"examples/{path.name}.md" for path in sorted(ROOT.glob("examples/*")) if path.is_dir()},
}


def _example_page(folder: Path) -> str:
    """Its README, and then its source."""
    readme = folder / "README.md"
    blocks = [readme.read_text() if readme.exists() else f"# examples/{folder.name}"]
    for name in sorted(path.relative_to(folder) for path in folder.rglob("*")):
        if (language := LANGUAGES.get(name.suffix)) and {"runs", "build"}.isdisjoint(name.parts):
            blocks += [f"## `{name}`", f"````{language}\n{(folder / name).read_text()}````"]
    return "\n\n".join(blocks)


def _slug(heading: str, separator: str) -> str:
    """As Git hosts make anchors, so that one link works there and in the site."""
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", separator)


def on_config(config: MkDocsConfig) -> None:
    config.mdx_configs["toc"] = {"slugify": _slug, "permalink": True}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for path, page in OUTSIDE.items():
        text = _example_page(path) if path.is_dir() else path.read_text()
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Point each link at its target's place in the site. One that has none stays, and fails the build."""
    own = page.file.src_uri
    source = next((path for path, name in OUTSIDE.items() if name == own), DOCS / own)
    folder = source if source.is_dir() else source.parent

    def relink(link: re.Match[str]) -> str:
        target = (folder / link[1]).resolve()
        outside = next((OUTSIDE[path] for path in (target, *target.parents) if path in OUTSIDE), None)
        if not target.exists() or not (outside or target.is_relative_to(DOCS)):
            return link[0]
        return "](" + os.path.relpath(DOCS / outside if outside else target, (DOCS / own).parent)

    return re.sub(r"\]\(([^):#\s]+)(?=[#)])", relink, markdown)
