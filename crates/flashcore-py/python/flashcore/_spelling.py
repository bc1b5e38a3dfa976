"""Puts the caller's names for its arguments into errors."""

import re

from ._native import EarlierCallError

# The argument at fault, and names in the rest of a message that cannot be mistaken for words.
_NAMES = re.compile(r"^\w+|\b[qkv]\b|\b\w+_\w+\b")


def respelled(error: Exception, spelling: str) -> Exception:
    """`spelling` is like "q=query k=key": the names of a `Call`, each with the caller's. The last of a name counts."""
    if isinstance(error, EarlierCallError):
        return error
    names = dict(pair.split("=") for pair in spelling.split())
    message = _NAMES.sub(lambda found: names.get(found[0], found[0]), str(error))
    return type(error)(message)
