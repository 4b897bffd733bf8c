"""Fills the command line's reference in, from the help of the commands."""

import re
import subprocess
import sys

MARK = "<!-- commands -->"


def on_page_markdown(markdown: str, **_: object) -> str:
    if MARK not in markdown:
        return markdown
    typer = [sys.executable, "-m", "typer", "paramserver.app.cli"]
    text = subprocess.check_output([*typer, "utils", "docs", "--name=paramserver"], text=True)
    return markdown.replace(MARK, re.sub(r"\A# .*", "", text))  # The page has its own title.
