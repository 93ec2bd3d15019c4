"""A line of bash as tree-sitter's tree. Where that grammar is known to part from bash's own, the line is refused."""

import itertools
import re
from collections.abc import Iterator

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from ingest.text import shorten
from ingest.tools.call import NotUnderstood

MAX_LINE_BYTES, MAX_DEPTH = 256 << 10, 256

_LANGUAGE = Language(tree_sitter_bash.language())
# The scanner takes some control characters for spaces, and gives code points to C's `isdigit`. To bash all are letters.
_PLAIN = bytes(byte if 32 <= byte < 127 or byte in b"\t\n" else ord("%") for byte in range(256))
# It also takes the dash of `python3 - <<END` for part of the operator.
_DASH_BEFORE_HERE_DOCUMENT = re.compile(rb"(?<=[ \t])-(?=[A-Za-z]*+[ \t]*+<<)")
_HERE_DOCUMENT = re.compile(
    rb"""(?<!<)<<(?P<dash>-?)[ \t]*(?:'(?P<single>[\w.-]+)'|"(?P<double>[\w.-]+)"|(?P<bare>\w\w+))(?=[\s;&|<>)])"""
)
# Bash evaluates these when it does arithmetic or shows a prompt, even out of quotes.
_EVALUATED_LATER = re.compile(rb"(?:\A|(?<=[\]\n]))(?>[^\]\n]*?\w\[)[^\]\n]*?(?:\$\(|`)|=\(\$\(|@P\}")
_ONLY_BASHS = ("((", "[[", "&>", "&>>", "ansi_c_string")
_MAX_HERE_DOCUMENTS, _MAX_PIPES, _MAX_RECOVERY_STEPS = 1000, 1000, 50
_CHUNK, _MAX_READS, _MAX_NODES = 512, 200_000, 300_000
_LONG_DELIMITER = re.compile(rb"(?<!<)<<(?!<)-?\s*(?:'[^'\n]{64}|\"[^\"\n]{64}|[^\s'\"]{64})")
_BAR = re.compile(rb"\|")
_RISKY = re.compile(rb"`|\$\(|[<>]\(|\\\n|\\.")
_GAP, _WORD, _QUOTED, _INERT = range(4)
"""Where a byte is: in no token, in one, where only substitutions are special, or where nothing is."""
_SUBSTITUTIONS = ("command_substitution", "process_substitution", "arithmetic_expansion")
_TEXTS = ("raw_string", "ansi_c_string", "string_content", "heredoc_content", "heredoc_body", "comment")
_LIKE_DOUBLE_QUOTES = ("string", "heredoc_body", "arithmetic_expansion", "subscript")


def _walk(root: Node, apart: tuple[str, ...] = ()) -> Iterator[tuple[Node, bool]]:
    """Each node that is not in one of the types `apart`, and whether single quotes are mere characters there."""
    pending = [(root, False, 0)]
    while pending:
        node, is_quoted, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise NotUnderstood(f"The command is nested or chained over the limit of {MAX_DEPTH} levels. Split it")
        yield node, is_quoted
        is_quoted = node.type in _LIKE_DOUBLE_QUOTES or (is_quoted and node.type != "command_substitution")
        pending += ((child, is_quoted, depth + 1) for child in reversed(node.children) if child.type not in apart)


def _parse(source: bytes) -> Node:
    """The scanner reads a here-document's line again at each `$` in it, so its reading is bounded."""
    reads, recoveries = itertools.count(), itertools.count()
    try:
        root = (
            Parser(_LANGUAGE)
            .parse(
                lambda at, _: source[at : at + _CHUNK] if next(reads) < _MAX_READS else b"",
                progress_callback=lambda _, has_error: has_error and next(recoveries) > _MAX_RECOVERY_STEPS,
            )
            .root_node
        )
    except ValueError:
        root = None
    if next(reads) >= _MAX_READS:
        raise NotUnderstood(
            f"Parsing the command reads over the limit of {_MAX_READS * _CHUNK:,} bytes. "
            "Shorten the lines of its here-document, or quote the delimiter"
        )
    if root is None:
        raise NotUnderstood("The command cannot be parsed as bash. Write it more plainly")
    if root.descendant_count > _MAX_NODES:
        raise NotUnderstood(f"The command is over the limit of {_MAX_NODES:,} syntax nodes. Split it")
    return root


def _bars_in_text(source: bytes) -> list[int]:
    """The parser's memory grows with the square of a pipeline's length. So of many `|`, those in text are hidden.

    They are found in a tree with no pipelines. `Line` confirms that each is in text in the real tree too.
    """
    if source.count(b"|") <= _MAX_PIPES:
        return []
    texts = (node for node, _ in _walk(_parse(source.replace(b"|", b"&"))) if node.type in _TEXTS and not node.children)
    bars = [bar.start() for node in texts for bar in _BAR.finditer(source, node.start_byte, node.end_byte)]
    if source.count(b"|") - len(bars) > _MAX_PIPES:
        raise NotUnderstood(f"The command is over the limit of {_MAX_PIPES:,} `|` outside quotes. Split it")
    return bars


def _without_literal_here_documents(source: bytes) -> tuple[bytes, list[tuple[int, int, int]]]:
    """The grammar misreads many here-documents. So one in which nothing expands becomes `<&-` and blanks.

    Also returns where each one's operator was, and the start and the end of its body.
    """
    result, blanked, at = bytearray(source), list[tuple[int, int, int]](), 0
    while found := _HERE_DOCUMENT.search(source, at):
        if len(blanked) == _MAX_HERE_DOCUMENTS:
            raise NotUnderstood(f"The command is over the limit of {_MAX_HERE_DOCUMENTS:,} here-documents. Split it")
        start, at = source.find(b"\n", found.end()) + 1, found.end()
        delimiter = b"\t*" * len(found["dash"]) + re.escape(found["single"] or found["double"] or found["bare"])
        last = re.compile(b"^%b$" % delimiter, re.MULTILINE).search(source, start) if start else None
        if not last or b"<<" in source[at:start] or source.endswith(b"\\\n", 0, start):
            break
        at = last.end()
        if not (found["bare"] and re.search(rb"[$`\\]", source[start:at])):
            result[found.start() : found.end()] = b"<&-".ljust(len(found[0]))
            result[start:at] = b" " * (at - start)
            blanked.append((found.start(), start, at))
    return bytes(result), blanked


def _substitution_around(node: Node | None) -> Node | None:
    while node and node.type not in _SUBSTITUTIONS:
        node = node.parent
    return node


class Line:
    def __init__(self, text: str, is_bash: bool) -> None:
        """If not `is_bash`, it is for any `sh`, and what only bash has is refused."""
        self._is_bash, written = is_bash, text.encode(errors="replace")
        if len(written) > MAX_LINE_BYTES:
            raise NotUnderstood(f"The command is over the limit of {MAX_LINE_BYTES:,} bytes. Split it")
        if b"\0" in written:
            raise NotUnderstood("The command has a NUL in it. Leave it out")
        self._written, (self.source, self._blanked) = written, _without_literal_here_documents(written)
        if _LONG_DELIMITER.search(self.source):
            raise NotUnderstood("The word after a `<<` is over the limit of 63 characters. Use a shorter one")
        plain = bytearray(_DASH_BEFORE_HERE_DOCUMENT.sub(b"%", self.source.translate(_PLAIN)) + b"\n")
        self._hidden = _bars_in_text(bytes(plain))
        for at in self._hidden:
            plain[at] = ord("%")
        self.root = _parse(bytes(plain))
        self._check()

    def text(self, node: Node) -> str:
        return self._written[node.start_byte : node.end_byte].decode(errors="replace")

    def between(self, start: int, end: int) -> str:
        return self.source[start:end].decode(errors="replace")

    def unclear(self, at: int, why: str = "cannot be parsed as bash") -> NotUnderstood:
        line, near = self._written.count(b"\n", 0, at) + 1, shorten(self.between(at, at + 200).partition("\n")[0], 60)
        return NotUnderstood(f"The command {why}, on line {line} at `{near}`. Write it more plainly")

    def _is_misread(self, node: Node) -> bool:
        text, before = (
            self.source[node.start_byte : node.end_byte],
            self.source[max(0, node.start_byte - 2) : node.start_byte],
        )
        match node.type:
            case kind if kind in _ONLY_BASHS and not self._is_bash:
                return True
            case "raw_string" | "ansi_c_string" | "string_content" | "expansion" if _EVALUATED_LATER.search(text):
                return True
            case "test_command" if not text.lstrip().startswith(b"[["):  # It is a command, which these would end.
                return any(
                    not part.is_named and set(part.type) & set("|&<>") and part.type not in ("<(", ">(")
                    for part, _ in _walk(node, _SUBSTITUTIONS)
                )
            case "file_redirect" | "heredoc_redirect" | "herestring_redirect" if before.endswith(b"}"):
                return True
            case "variable_assignment":  # The grammar ends `x='a'\b` at its backslash, and takes `b` for a program.
                is_prefix = node.parent is not None and node.parent.type == "command"
                return is_prefix and self.source[node.end_byte : node.end_byte + 1] not in b" \t\n<>&"
            case "compound_statement":  # To bash, `{a` is one word.
                return bool(re.match(rb"\s*\{[^\s(<>\\]", text))
            case "number" if text.isdigit() and re.match(
                rb"[<>](?!\()", self.source[node.end_byte : node.end_byte + 2]
            ):
                return node.parent is not None and node.parent.type == "command"  # It is a file descriptor.
            case "simple_expansion":
                return bool(re.search(rb"\$[\s\\]", text))
            case "file_descriptor" | "comment" if re.search(rb"(?:[^\s;&|(`]|\\.)\Z", before, re.DOTALL):
                return True
            case "file_descriptor":
                return not text.isdigit()
            case "<<" | "<<-":
                return text.strip() != node.type.encode()
            case "heredoc_start":
                return self.source[node.end_byte : node.end_byte + 1] not in b" \t\n;&|<>)"
            case "word" if re.search(rb"[\s;&|<>()'\"]", re.sub(rb"\\.", b"", text)):
                return not any(
                    above and above.type == "expansion" for above in (node.parent, node.parent and node.parent.parent)
                )
        return node.is_error or node.is_missing

    def _check(self) -> None:
        source, known = self.source, set[int]()
        places = bytearray(len(source) + 1)
        for node, is_quoted in _walk(self.root):
            start, end, kind, place = node.start_byte, node.end_byte, node.type, _WORD
            if self._is_misread(node):
                raise self.unclear(start)
            if kind == "comment" or (kind in ("raw_string", "ansi_c_string") and not is_quoted):
                place = _INERT
            elif kind == "heredoc_redirect":
                start, end, place = self._here_document(node)
            elif kind in ("string", "string_content", "heredoc_content"):
                place = _QUOTED
            elif kind in _SUBSTITUTIONS:
                known.update(self._marks(node))
                place = _GAP
            elif node.children or kind == "heredoc_body":
                continue
            places[start:end] = bytes([place]) * (end - start)
        self._check_places(places, known)
        for at in self._hidden:
            if places[at] not in (_QUOTED, _INERT):
                raise self.unclear(at)
        for operator, start, end in self._blanked:
            token, body = (self.root.descendant_for_byte_range(at, at + 1) for at in (operator, start - 1))
            is_apart = _substitution_around(token) != _substitution_around(body) or any(places[start - 1 : end])
            if not token or token.type != "<&-" or is_apart:
                raise self.unclear(operator)

    def _check_places(self, places: bytearray, known: set[int]) -> None:
        """Every substitution and every escape must be in the tree, and a line may be continued only between words."""
        source, at = self.source, 0
        while found := _RISKY.search(source, at):
            start, mark, place = found.start(), found[0], places[found.start()]
            at = start + 1 if place == _INERT else found.end()
            if mark == b"\\\n":
                before, after = source[start - 1 : start], source[at : at + 1]
                is_sound = before not in (b"", b"\n") and (before in b" \t" or after in b" \t")
            else:
                is_sound = place != _GAP if mark[:1] == b"\\" else place == _QUOTED and mark[:1] in b"<>"
            if not (is_sound or place == _INERT or start in known):
                raise self.unclear(start)

    def _marks(self, node: Node) -> list[int]:
        text = self.source[node.start_byte : node.end_byte]
        start = node.end_byte - len(text.lstrip())
        if not text.endswith(b"`"):
            return [start]
        if b"\\" in text or text.count(b"`") != 2:  # Bash reads what is between backquotes twice.
            raise self.unclear(start)
        return [start + text.lstrip().index(b"`"), node.end_byte - 1]

    def _here_document(self, node: Node) -> tuple[int, int, int]:
        """Where its body starts and ends, and what kind of place that is."""
        parts = {child.type: child for child in node.children}
        word = self.text(parts["heredoc_start"])
        plain = re.fullmatch(r"""'([^'\\]+)'|"([^"\\$`]+)"|\\?([\w.@%+:!-]+)""", word)
        if not plain or "heredoc_end" not in parts or "heredoc_body" not in parts:
            raise self.unclear(node.start_byte)
        body, delimiter = parts["heredoc_body"], re.escape(plain[plain.lastindex or 0].encode())
        head = max(child.end_byte for child in node.children if child.end_byte <= body.start_byte and child != body)
        start = self.source.find(b"\n", head) + 1
        last = re.compile(b"^" + b"\t*" * ("<<-" in parts) + delimiter + b"$", re.MULTILINE).search(self.source, start)
        if not start or not last or last.end() != parts["heredoc_end"].end_byte:
            raise self.unclear(node.start_byte)
        return start, last.start(), _INERT if word[0] in "'\"\\" else _QUOTED
