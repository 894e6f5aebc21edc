"""Put text into Markdown so that it stays text."""

import re

from kernelsteps.sim.printable import printable


def fenced(title: str, language: str, lines: list[str]) -> str:
    """A block of code, which nothing in the code can end."""
    text = printable("\n".join(lines).rstrip())
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{title}\n\n{fence}{language}\n{text}\n{fence}"


def inline(code: str) -> str:
    """Code within a line of Markdown, which nothing in the code can end."""
    ticks = "`" * max([1, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{ticks} {printable(' '.join(code.split()))} {ticks}"


def escaped(text: str) -> str:
    """On one line, and so that Markdown keeps it as text."""
    return re.sub(r"[\\`*<>\[\]|$&]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(text.split()))
