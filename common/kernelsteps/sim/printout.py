"""What a launch's printf calls write. As on a GPU, there is only so much room for it."""

MOST_CHARACTERS = 100_000


class Printout:
    """Once it is `full`, printf does nothing, and so a loop that prints runs into its limit."""

    def __init__(self, silent: bool) -> None:
        self.full, self._room = silent, MOST_CHARACTERS
        self._pieces: list[str] = []

    def write(self, text: str) -> None:
        """Even a call that prints nothing takes some room."""
        if self.full:
            return
        self._pieces.append(text[: self._room])
        self._room -= max(len(text), 1)
        if self._room <= 0:
            self.full = True
            self._pieces.append(
                f"\n[printf stops after {MOST_CHARACTERS:,} characters: print from fewer threads]\n"
            )

    def take(self) -> str:
        """What has been written since the last time."""
        text, self._pieces = "".join(self._pieces), []
        return text
