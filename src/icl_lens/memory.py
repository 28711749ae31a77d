"""Refusing work that cannot fit, before anything is allocated."""

import psutil

from icl_lens.errors import InputError

GB = 10**9


def available() -> int:
    return int(psutil.virtual_memory().available)


def require(needed: float, what: str, advice: str = "", limit: float | None = None) -> None:
    """Raises unless `needed` bytes fit in `limit` and in the memory that is free now."""
    free = available()
    room, name = (limit, "the limit is") if limit and limit < free else (free, "this machine has")
    if needed > room:
        raise InputError(
            f"{what} needs about {needed / GB:,.1f} GB of memory, and {name} "
            f"{room / GB:,.1f} GB. {advice}".strip()
        )
