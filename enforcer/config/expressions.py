"""Compiles the JSON paths and regular expressions that a user writes.

The text of each `ValueError` follows the expression in a message, after "which".
"""

import re
from typing import Any

import jsonpath_rfc9535 as jsonpath
import re2

_SPANS_LINES = re.compile(r"(?<!\\)(?:\\\\)*\\[AzC]|\n|\(\?[a-zU]*-[a-zU]*m")


def json_path(text: str) -> jsonpath.JSONPathQuery:
    try:
        return jsonpath.compile(text)
    except (jsonpath.JSONPathError, RecursionError, ValueError) as error:
        raise ValueError(f"is not a JSON path such as `$.people[*].name`: {error}") from None


def line_pattern(text: str) -> Any:
    """An RE2 pattern over bytes. Each of its matches lies within one line."""
    options = re2.Options()
    options.log_errors, options.never_nl = False, True
    try:
        re2.compile(text.encode(), options)  # So that an error quotes it as it was written.
        pattern = re2.compile(b"(?m)" + text.encode(), options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error.args[0]
        raise ValueError(f"is not a regular expression that RE2 accepts: {cause}") from None
    if pattern.search(b""):
        raise ValueError("matches where there is no text")
    if _SPANS_LINES.search(text):
        raise ValueError("cannot work, since a pattern is matched within one line: use `^` and `$` for its ends")
    return pattern
