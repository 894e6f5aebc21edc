"""What a launch's printf calls write. As on a GPU, there is only so much room for it."""

from kernelsteps.sim.printable import printable

MOST_CHARACTERS = 100_000


class Printout:
    """Once it is `full`, printf does nothing, and so a loop that prints runs into its limit."""

    def __init__(self, silent: bool) -> None:
        self.room = 0 if silent else MOST_CHARACTERS  # in characters
        self._pieces: list[str] = []

    @property
    def full(self) -> bool:
        """Whether no room is left."""
        return self.room <= 0

    def write(self, text: str) -> None:
        """Even a call that prints nothing takes some room."""
        if self.full:
            return
        self._pieces.append(text[: self.room])
        self.room -= max(len(text), 1)
        if self.full:
            self._pieces.append(
                f"\n[printf stops after {MOST_CHARACTERS:,} characters: print from fewer threads]\n"
            )

    def take(self) -> str:
        """What has been written since the last time, with control characters spelled out."""
        text, self._pieces = "".join(self._pieces), []
        return printable(text)
