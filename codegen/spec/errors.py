"""The one exception that users see."""

import difflib
from collections.abc import Iterable


class GemmeryError(Exception):
    """Something that the caller can put right. The message names the cause and the remedy."""


def unknown(what: str, given: object, known: Iterable[str]) -> GemmeryError:
    """The error for a name that is not among `known`, with the nearest one suggested."""
    names = list(map(str, known))
    nearest = difflib.get_close_matches(str(given), names, n=1)
    hint = f"did you mean {nearest[0]!r}? Choose" if nearest else "choose"
    return GemmeryError(f"unknown {what} {given!r}; {hint} from {', '.join(names)}")
