"""The user's own folders for caches and for data, which a user without a home does not have."""

from collections.abc import Callable
from pathlib import Path

import platformdirs

NO_HOME = "this user has no home folder"


def _found(find: Callable[[str], Path]) -> Path | None:
    try:
        folder = find("kernelsteps")
    except RuntimeError:
        return None
    return folder if folder.is_absolute() else None  # an older platformdirs leaves the "~" in


def cache() -> Path | None:
    """The platform's usual place for what can be made again, or None without a home folder."""
    return _found(platformdirs.user_cache_path)


def data() -> Path | None:
    """The platform's usual place for what is to be kept, or None without a home folder."""
    return _found(platformdirs.user_data_path)
