"""Lets a page link to any file of the repository, as it would on a git host.

Each file outside docs/ that is linked to becomes a page under repository/. A link to a file that
does not exist is left as it is, for strict mode to refuse.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")
COPIES = "repository"
COPIED_WHOLE = {".md", ".png", ".svg"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    docs = Path(config.docs_dir).resolve()
    pages = [docs / file.src_uri for file in files.documentation_pages()]
    targets = [docs.parent / "examples" / "README.md"]  # It is in the nav.
    targets += [target for page in pages for target in _targets(page)]
    while targets:
        target = targets.pop()
        uri = _uri(target, docs)
        if target.is_relative_to(docs) or uri in files.src_uris:
            continue
        files.append(File.generated(config, uri, content=_content(target, docs.parent)))
        if target.suffix == ".md":
            targets += _targets(target)
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, **_: object) -> str:
    docs, uri = Path(config.docs_dir).resolve(), Path(page.file.src_uri)
    if uri.is_relative_to(COPIES):
        source = docs.parent / uri.relative_to(COPIES)
        if not source.exists():  # a listing of code, which has no links
            return markdown
    else:
        source = docs / uri

    def moved(link: re.Match[str]) -> str:
        target = (source.parent / link[0]).resolve()
        return os.path.relpath(_uri(target, docs), uri.parent) if target.is_file() else link[0]

    return LINK.sub(moved, markdown)


def _targets(page: Path) -> Iterator[Path]:
    linked = ((page.parent / link).resolve() for link in LINK.findall(page.read_text("utf-8")))
    return filter(Path.is_file, linked)


def _uri(file: Path, docs: Path) -> str:
    if file.is_relative_to(docs):
        return file.relative_to(docs).as_posix()
    suffix = "" if file.suffix in COPIED_WHOLE else ".md"
    return f"{COPIES}/{file.relative_to(docs.parent).as_posix()}{suffix}"


def _content(file: Path, root: Path) -> bytes | str:
    if file.suffix in COPIED_WHOLE:
        return file.read_bytes()
    code = f"````{file.suffix[1:]}\n{file.read_text('utf-8')}\n````"
    return f"---\nsearch:\n  exclude: true\n---\n\n# `{file.relative_to(root)}`\n\n{code}\n"
