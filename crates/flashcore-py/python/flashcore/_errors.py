"""Gives errors the caller's names for its arguments.

An error of the native module that is about an argument starts with that argument's name, and has it as its attribute
`argument`. A function whose arguments have other names passes *aliases*, such as "q=query k=key". They are one string
so that an operator can carry them through a compiled graph. The last alias of a name counts.
"""

# All that the package's functions call an argument whose values a GPU checks.
_SYNONYMS = {
    "kv_lens": "kv_lens, cache_seqlens or seqused_k",
    "page_table": "page_table, block_table or cache_batch_idx",
    "kv_starts": "kv_starts or cache_leftpad",
    "q_lens": "q_lens or seqused_q",
    "cu_seqlens_q": "cu_seqlens_q, cu_seq_q, cu_seqlens or cu_seqlens_k_new",
    "cu_seqlens_k": "cu_seqlens_k, cu_seq_k or cu_seqlens",
}
# Those of the latest call with lengths or offsets.
latest_aliases = [""]


class EarlierCallError(ValueError):
    """A GPU has found a bad length or index in a call that had returned already.

    Which call that was is not known. So it gives the name that the latest call with lengths used, and then all others.
    """

    argument = ""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self._aliases = f"offsets=offs {latest_aliases[0]}"

    def __str__(self) -> str:
        message = alias_of(self.argument, self._aliases) + str(self.args[0]).removeprefix(self.argument)
        return f"{message} (in other functions: {_SYNONYMS[self.argument]})" if self.argument in _SYNONYMS else message


def alias_of(name: str, aliases: str) -> str:
    for pair in reversed(aliases.split()):
        own, alias = pair.split("=")
        if own == name:
            return alias
    return name


def rename_argument(error: Exception, aliases: str) -> None:
    """Changes `error`, if it is about an argument of this call."""
    argument = getattr(error, "argument", None)
    if argument is not None and not isinstance(error, EarlierCallError):
        alias = alias_of(argument, aliases)
        error.args = (alias + str(error).removeprefix(argument),)
        vars(error)["argument"] = alias
