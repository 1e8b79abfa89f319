"""Add what we know to an exception, which keeps its type."""

from __future__ import annotations


def explain(error: BaseException, text: str) -> None:
    """Put `text` in the error's message, or in a note where its class makes the message by itself."""
    if text in str(error):
        return
    if isinstance(error, OSError) and isinstance(error.strerror, str):
        error.strerror = f"{error.strerror} ({text})"
    elif not error.args:
        error.args = (text,)
    elif isinstance(error.args[0], str) and not isinstance(error, KeyError):
        error.args = (f"{error.args[0]} ({text})", *error.args[1:])
    elif isinstance(error.args[0], BaseException) and len(error.args) == 1:  # As requests wraps urllib3's.
        explain(error.args[0], text)
    if text not in str(error):
        vars(error).setdefault("__notes__", []).append(text)
