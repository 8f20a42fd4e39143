"""MkDocs hooks that adapt pages written for the repository's layout to the site's."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the files outside `docs/` that the manual links to. README.md becomes the home page."""
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("examples/*.*")]:
        relative_path = path.relative_to(ROOT).as_posix()
        files.append(File(relative_path, str(ROOT), config.site_dir, config.use_directory_urls))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """Drop `docs/` and `../` from links, and unescape `|` in code spans, which only GitHub's tables need."""
    markdown = re.sub(r"\]\((?:docs|\.\.)/", "](", markdown)
    return re.sub(r"`[^`\n]+`", lambda code_span: code_span[0].replace(r"\|", "|"), markdown)
