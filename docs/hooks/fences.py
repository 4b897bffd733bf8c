"""Drops the mark `notest` from code fences, where Python-Markdown would not take it."""

import re


def on_page_markdown(markdown: str, **_: object) -> str:
    return re.sub(r"^( *```\w+) notest$", r"\1", markdown, flags=re.MULTILINE)
