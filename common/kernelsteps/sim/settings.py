"""How to simulate."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    """The simulator's checks and limits, which `ks.use_backend` sets."""

    check: bool = True
    max_steps: float = 2_000_000
    max_seconds: float = 300
    dry_run: bool = False  # see `backends.dry_run`
    inner: bool = False  # whether a dry run runs two inner clusters, and not the first and last
    timed: bool = False  # whether a launch keeps a journal for an estimate, and gives no report
