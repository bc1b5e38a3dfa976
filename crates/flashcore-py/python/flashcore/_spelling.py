"""Puts the caller's names for its arguments into errors."""

import re

# The argument at fault, and names in the rest of a message that cannot be mistaken for words.
_NAMES = re.compile(r"^\w+|\b[qkv]\b|\b\w+_\w+\b")
# All that the package's functions call an argument whose values a GPU checks.
_SYNONYMS = {
    "kv_lens": "kv_lens, cache_seqlens or seqused_k",
    "page_table": "page_table, block_table or cache_batch_idx",
    "kv_starts": "kv_starts or cache_leftpad",
    "q_lens": "q_lens or seqused_q",
    "cu_seqlens_q": "cu_seqlens_q, cu_seq_q, cu_seqlens or cu_seqlens_k_new",
    "cu_seqlens_k": "cu_seqlens_k, cu_seq_k or cu_seqlens",
}
# That of the latest call with lengths or offsets.
latest_spelling = [""]


class EarlierCallError(ValueError):
    """A GPU has found a bad length or index in a call that had returned already.

    Which call that was is not known. So it gives the name that the latest call with lengths used, and then all others.
    """

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self._spelling = f"offsets=offs {latest_spelling[0]}"

    def __str__(self) -> str:
        argument, _, rest = str(self.args[0]).partition(":")
        synonyms = f" (in other functions: {_SYNONYMS[argument]})" if argument in _SYNONYMS else ""
        return f"{_renamed(argument, self._spelling)}:{rest}{synonyms}"


def respelled(error: Exception, spelling: str) -> Exception:
    """`spelling` is like "q=query k=key": the names of a `Call`, each with the caller's. The last of a name counts."""
    return error if isinstance(error, EarlierCallError) else type(error)(_renamed(str(error), spelling))


def _renamed(text: str, spelling: str) -> str:
    names = dict(pair.split("=") for pair in spelling.split())
    return _NAMES.sub(lambda found: names.get(found[0], found[0]), text)
