"""The built-in regex providers. They use RE2, which takes time linear in the text, whatever the pattern."""

import functools
from collections.abc import Callable
from typing import Any


@functools.lru_cache(maxsize=4096)
def compiled(pattern: str) -> Any:
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error.args[0]
        raise ValueError(f"this is not a regular expression that RE2 accepts: {cause}") from None


def _is_match(pattern: str, text: str | None) -> bool:
    return text is not None and compiled(pattern).search(text) is not None


def _find(pattern: str, text: str | None) -> str:
    match = None if text is None else compiled(pattern).search(text)
    return match.group() if match else ""


def _count(pattern: str, text: str | None) -> int:
    return 0 if text is None else sum(1 for _ in compiled(pattern).finditer(text))


FUNCTIONS: dict[str, Callable[..., object]] = {"regex_is_match": _is_match, "regex_find": _find, "regex_count": _count}
