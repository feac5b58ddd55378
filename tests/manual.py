"""README.md and the pages under docs/, as a Markdown parser sees them."""

import functools
import re
import shlex
from collections import Counter
from itertools import dropwhile, pairwise, takewhile
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


@functools.cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def inline(page, *kinds):
    children = (child for token in tokens(page) for child in token.children or ())
    return [child for child in children if child.type in kinds]


def blocks(page, *languages):
    fences = (token for token in tokens(page) if token.type == "fence")
    return [fence for fence in fences if fence.info.partition(" ")[0] in languages]


def code_spans(page):
    return [span.content for span in inline(page, "code_inline")]


def links(page):
    return [
        link.attrs.get("href") or link.attrs["src"] for link in inline(page, "link_open", "image")
    ]


def anchors(page):
    """As GitHub names them."""
    titles = (text for start, text in pairwise(tokens(page)) if start.type == "heading_open")
    texts = ("".join(child.content for child in title.children) for title in titles)
    counts = Counter(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in texts)
    return {name + f"-{i}" * bool(i) for name, count in counts.items() for i in range(count)}


def commands(page):
    """The words of each shell command, without the variables before it or redirections after."""
    for block in blocks(page, "sh", "bash", "console"):
        lines = block.content.replace("\\\n", " ").splitlines()
        if block.info == "console":
            lines = [line[2:] for line in lines if line.startswith("$ ")]
        for line in lines:
            words = dropwhile(re.compile(r"\w+=").match, shlex.split(line, comments=True))
            if command := list(takewhile(lambda word: word not in (">", ">>", "|", "&&"), words)):
                yield command
