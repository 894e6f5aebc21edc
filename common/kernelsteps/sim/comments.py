"""Tell the code in a kernel's source from its comments."""

import re

_COMMENT = re.compile(r"//.*|/\*[\s\S]*?\*/")


def without_comments(code: str) -> str:
    """With a space for each comment, as the compiler has it. Every line keeps its number."""
    return _COMMENT.sub(lambda comment: " " + "\n" * comment[0].count("\n"), code)
