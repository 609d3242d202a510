"""MkDocs hooks: add the pages that lie outside docs/, and fill in the generated reference.

Links are written to work in the repository. The site has the same layout without the folder docs/,
so each link is rewritten for it.
"""

import posixpath
import re
import sys
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[2]
OUTSIDE_DOCS = (
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "examples/README.md",
    "benchmarks/README.md",
    "cluster/*.*",
)
RELATIVE_LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for pattern in OUTSIDE_DOCS:
        for path in sorted(ROOT.glob(pattern)):
            name = path.relative_to(ROOT).as_posix()
            files.append(File(name, str(ROOT), config.site_dir, config.use_directory_urls))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    folder_in_repository = Path(page.file.abs_src_path).parent.relative_to(ROOT).as_posix()
    folder_in_site = posixpath.dirname(page.file.src_uri) or "."

    def for_the_site(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(folder_in_repository, link[0]))
        return posixpath.relpath(target.removeprefix("docs/"), folder_in_site)

    return RELATIVE_LINK.sub(for_the_site, markdown) + _generated(page.file.src_uri)


def _generated(page: str) -> str:
    # Describe this checkout's code, even if another copy of multiswag is installed.
    if str(ROOT) not in sys.path:
        sys.path.insert(0, str(ROOT))
    from docs.generator.reference import PAGES

    return f"\n\n{PAGES[page]()}" if page in PAGES else ""
