"""Keeps a pipe's data for the command that reads it.

In bashkit, the first of our commands within `a | { b; c; }` takes the pipe for good, whether it reads it or not. But
once a command that does not stream has run, the pipe is held whole and each can have it. So one is put first.
"""

from collections.abc import Iterator

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

HOLD = "__hold"

_OPENERS = ("while", "until", "if", "{", "(", "do")
_BASH = Language(tree_sitter_bash.language())


def _opener(node: Node) -> Iterator[int]:
    if node.type in ("redirected_statement", "for_statement", "c_style_for_statement"):
        yield from _opener(body) if (body := node.child_by_field_name("body")) else ()
    elif node.children and node.children[0].type in _OPENERS:
        yield node.children[0].end_byte


def _places(root: Node) -> Iterator[int]:
    pending = [root]
    while pending:
        pending += (node := pending.pop()).children
        if node.type == "pipeline":
            yield from (place for stage in node.named_children[1:] for place in _opener(stage))
        elif node.type == "while_statement":  # It may be in a function, which may be in a pipeline.
            condition = node.child_by_field_name("condition")
            yield from _opener(node) if condition and b"read" in (condition.text or b"").split() else ()


def holding(script: str) -> str:
    if "|" not in script:
        return script
    data = script.encode()
    places = sorted({*_places(Parser(_BASH).parse(data).root_node)})
    return f" {HOLD};".join(data[start:end].decode() for start, end in zip([0, *places], [*places, None], strict=True))
