"""The requests of a line of bash: each simple command, wherever it stands, with its redirections and its operands.

Nothing is run, so every branch counts as taken. A line is refused if a program, a redirection's file or the directory
of a relative path is known only when it runs, and whenever a limit is reached.
"""

import os
import re
from collections import ChainMap, Counter
from collections.abc import Iterable
from itertools import pairwise
from typing import Literal

from msgspec import Struct, structs
from tree_sitter import Node

from ingest.text import shorten
from ingest.tools import operands, programs
from ingest.tools.budget import Budget, for_lookups, for_text
from ingest.tools.call import MAX_EFFECTS, Effect, NotUnderstood
from ingest.tools.effects import MAX_FILE_REQUESTS, on_host, on_program, on_url
from ingest.tools.files import Files
from ingest.tools.grammar import MAX_DEPTH, Line
from ingest.tools.machine import AgentMachine, Kind
from ingest.tools.words import Unfollowed, Word, expanded
from ingest.vocabulary import UTILITIES

_SIMPLE = ("command", "declaration_command", "unset_command")
_REDIRECTS = ("file_redirect", "heredoc_redirect", "herestring_redirect")
_INERT = ("word", "raw_string", "string_content", "number")
_APART = ("subshell", "command_substitution", "process_substitution")
_LOOPS = ("for_statement", "while_statement", "c_style_for_statement", "function_definition")
# tree-sitter takes these for programs when it has lost its way, and these change what a later word means.
_KEYWORD = re.compile(r"[{}!]|\[\[|\]\]|if|then|else|elif|fi|do|done|case|esac|for|while|until|select|function|coproc")
_ASSIGNING = ("read", "printf", "declare", "typeset", "export", "local", "readonly", "mapfile", "readarray", "getopts")
_SHARING_STATUS = ("env", "timeout", "nice", "time", "command", *programs.SHELLS)
_BASHS_OWN = re.compile(r"_|BASH.*|S?RANDOM|SECONDS|LINENO|EPOCH.*|(OLD)?PWD|E?UID|PPID|REPLY|OPT.*|PIPESTATUS|GROUPS")
_RUN_AS_CODE = ("PS4", "BASH_ENV", "PROMPT_COMMAND")
_OTHER_RULES = re.compile(
    r"\b(shopt(?!\s+-[su]\s+nullglob[ \t]*(?:[;&\n]|$))|GLOBIGNORE|CDPATH|set\s+-\w*[fP]|cd\s*\(|function\s+cd)"
)
_OTHER_OPTIONS = re.compile(r"\b(noglob|physical)\b")
_BRANCHES = ("elif_clause", "else_clause", "case_item")
_MOVING = ("cd", "pushd", "popd")
_ENDING = ("exit", "exec", "return", "trap", "set", "source", ".")
_MENTION = re.compile(r"(?<![\w$./{-])(\w++)(?![./-])|\$\{(\w++):?=")
_USE = re.compile(r"\$\{?(\w+)", re.ASCII)
_BETWEEN_WORDS = re.compile(r"(?:[ \t]|\\\n)*")
_MAX_NESTED_LINES, _CHARS_TO_A_WORD, _VARIABLES_TO_A_STEP = 8, 10, 50

Status = Literal["any", "zero", "none"]


class _Scope(Struct):
    cwd: str | None
    variables: dict[str, str]

    def copy(self) -> "_Scope":
        return _Scope(self.cwd, dict(self.variables))

    def merge(self, other: "_Scope") -> None:
        """Keep what holds either way."""
        self.cwd = self.cwd if other.cwd == self.cwd else None
        self.variables = {name: text for name, text in self.variables.items() if other.variables.get(name) == text}


class _Reading:
    """What a line shares with the lines that it starts."""

    def __init__(self) -> None:
        self.effects: list[Effect] = []
        self.may_end_early = False
        """If so, the line's status need not be that of its last command."""
        self.changed: dict[str, Kind | None] = {}
        self.text, self.lookups = for_text(), for_lookups()
        self.steps = Budget(500_000, "Following the command takes over the limit of {} steps. Split it")
        self.names = Budget(200_000, "The command's patterns search over the limit of {} names. Narrow them")
        self.commands = Budget(
            MAX_EFFECTS, "The line would raise over the limit of {} requests for commands and hosts. Split it"
        )
        self.files = Budget(
            MAX_FILE_REQUESTS,
            "The line would raise over the limit of {} requests on files. Work on one part of them at a time",
        )


class _Reader:
    def __init__(self, text: str, machine: AgentMachine, outer: "_Reader | None", is_bash: bool) -> None:
        self._line, self._machine, self._is_bash = Line(text, is_bash), machine, is_bash
        text = re.sub(r"""['"\\]""", "", self._line.source.decode(errors="replace"))
        self._loop_variables = Counter(re.findall(r"\bfor\s+(\w+)\s+in\b", text))
        self.whole: _Reading = outer.whole if outer else _Reading()
        self._depth: int = outer._depth + 1 if outer else 0
        self._mentions = Counter(found[1] or found[2] for found in _MENTION.finditer(text))
        self._moves = any(self._mentions[name] for name in _MOVING)
        has_options = re.search(r"(?<!\w)-\w*o\b", text) and _OTHER_OPTIONS.search(text)
        self._is_usual: bool = (not outer or outer._is_usual) and not (has_options or _OTHER_RULES.search(text))
        """Whether `cd` and patterns work as they do by default."""
        self._has_nullglob: bool = "nullglob" in text or bool(outer and outer._has_nullglob)
        if any(self._mentions[name] for name in _RUN_AS_CODE):
            raise NotUnderstood(f"Bash runs what {', '.join(_RUN_AS_CODE)} hold, which cannot be told. Leave them out")
        if self._depth > _MAX_NESTED_LINES:
            raise NotUnderstood(f"Shells within shells are over the limit of {_MAX_NESTED_LINES} levels. Use fewer")

    def read(self, scope: _Scope, status: Status) -> None:
        for name in [*scope.variables]:
            self._bind(scope, name, scope.variables[name], mentions=0)
        self._sequence(self._line.root, scope, status, is_sure=True)

    def _add(self, effects: Iterable[Effect], status: Status = "none") -> None:
        for effect in effects:
            (self.whole.files if effect.action.startswith("fs:") else self.whole.commands).spend(1)
            self.whole.effects.append(structs.replace(effect, shares_status=status))

    def _files(self, scope: _Scope) -> Files:
        return Files(scope.cwd, self._machine, self.whole.changed, self.whole.lookups)

    def _bind(self, scope: _Scope, name: str, value: str | None, mentions: int = 1) -> None:
        """A value is followed only if nothing else in the line, such as `read`, names the variable."""
        scope.variables.pop(name, None)
        is_alone = self._mentions[name] <= mentions and not self._mentions["IFS"]
        if value is not None and is_alone and not _BASHS_OWN.fullmatch(name):
            scope.variables[name] = value

    def _spend(self, words: list[Word]) -> None:
        """Loops, variables and wrappers have the same text read many times."""
        self.whole.text.spend(sum(len(word.text) + _CHARS_TO_A_WORD for word in words))

    def _expand(self, written: str, scope: _Scope) -> list[Word]:
        def matches(pattern: str) -> list[str] | None:
            if not self._is_usual:
                raise Unfollowed("the line changes how patterns or `cd` work. Write the names out")
            if not (scope.cwd or pattern[0] == "/"):
                raise Unfollowed("the directory is known only when the line runs. Give the absolute path")
            found = self._machine.matches(pattern, scope.cwd or "/", self.whole.names.spend)
            return found if found or not self._has_nullglob else None

        variables = ChainMap({"PWD": scope.cwd} if scope.cwd and not self._mentions["PWD"] else {}, scope.variables)
        self.whole.text.spend(len(written) + sum(len(variables.get(name, "")) for name in _USE.findall(written)))
        self._spend(words := expanded(written, variables, matches, self.whole.text))
        return words

    def _sequence(self, node: Node, scope: _Scope, status: Status, is_sure: bool) -> None:
        """`is_sure` says that it runs whenever what follows it does."""
        parts = [child for child in node.children if child.type != "comment"]
        last = next((part for part in reversed(parts) if part.is_named), None)
        for part, after in zip(parts, [*parts[1:], None], strict=False):
            is_background = after is not None and after.type == "&"
            own = status if part == last and not is_background else "none"
            self._statement(part, scope.copy() if is_background else scope, own, is_sure)

    def _statement(self, node: Node, scope: _Scope, status: Status, is_sure: bool) -> None:
        """What it changes in `scope` stays only if that is certain."""
        inner = scope.copy()
        is_certain = self._visit(node, inner, status, []) and is_sure
        if is_certain:
            scope.cwd, scope.variables = inner.cwd, inner.variables
        else:
            scope.merge(inner)

    def _visit(self, node: Node, scope: _Scope, status: Status, redirects: list[Node]) -> bool:
        """Leaves `scope` as it is if `node` succeeds, and returns whether it is also so otherwise.

        tree-sitter hangs a redirection on a whole list or pipeline, so `redirects` are handed down to its last command.
        """
        self.whole.steps.spend(1 + len(scope.variables) // _VARIABLES_TO_A_STEP)
        if node.type in _INERT and not node.child_count:
            return True
        kind, parts = node.type, [child for child in node.named_children if child.type != "comment"]
        if kind in _SIMPLE:
            return self._command(node, scope, status, redirects)
        if kind == "redirected_statement" and (body := node.child_by_field_name("body")):
            return self._visit(body, scope, status, [part for part in parts if part != body] + redirects)
        if kind == "list":
            return self._list(node, parts, scope, status, redirects)
        if kind in ("pipeline", "negated_command"):
            for part in parts:
                self._visit(part, inner := scope.copy(), "none", redirects if part == parts[-1] else [])
            scope.merge(scope if kind == "pipeline" and self._is_usual else inner)
            return True
        self._redirect(redirects + [node] * (kind in _REDIRECTS), scope, None)
        if kind == "variable_assignment" and node.parent and node.parent.type not in _SIMPLE:
            self._within(node, scope)
            name, _, written = self._line.text(node).partition("=")
            self.whole.text.spend(len(name) + len(written))
            written = f'"{written}"' if _USE.fullmatch(written) else written  # An assignment does not split it.
            words = [] if re.search(r"[*?\[{]|:~", written) else self._expand(written, scope)
            self._bind(scope, name, words[0].text if len(words) == 1 and words[0].is_known else None)
            return True
        if kind in _APART:
            self._sequence(node, scope.copy(), "none", is_sure=True)
        elif kind in _LOOPS:
            self._loop(node, scope)
        elif kind in ("if_statement", "compound_statement", *_BRANCHES):
            self._branch(node, scope)
        elif kind not in _REDIRECTS:
            for part in parts:
                self._statement(part, scope, "none", is_sure=False)
        return True

    def _branch(self, node: Node, scope: _Scope) -> None:
        """Its own commands run in turn, if at all, and another branch runs in their place."""
        inner, conditions = scope.copy(), set(node.children_by_field_name("condition"))
        for part, after in pairwise([*node.children, None]):
            assert part
            if part.type in _BRANCHES:
                self._branch(part, scope)
            elif part in conditions:
                self._statement(part, scope, "none", is_sure=False)
                inner = scope.copy()
            elif part.is_named:
                self._statement(part, inner, "none", is_sure=not (after and after.type == "&"))
        scope.merge(inner)

    def _list(self, node: Node, parts: list[Node], scope: _Scope, status: Status, redirects: list[Node]) -> bool:
        left, right = parts
        if any(child.type == "||" for child in node.children):
            before = scope.copy()
            is_certain = self._visit(left, scope, "none", [])
            otherwise = scope.copy()
            otherwise.merge(scope if is_certain else before)
            self._visit(right, otherwise, "none", redirects)
            scope.merge(scope if re.fullmatch(r"exit( [0-9]+)?", self._line.text(right)) else otherwise)
            return True
        status = "none" if status == "none" else "zero"
        is_certain, after_left = self._visit(left, scope, status, []), scope.copy()
        self._visit(right, scope, status, redirects)
        return is_certain and scope == after_left

    def _loop(self, node: Node, scope: _Scope) -> None:
        """A body that changes the directory would start its next round, or each call, somewhere else."""
        self.whole.may_end_early |= node.type == "function_definition"
        moves = node.type == "function_definition" and self._moves
        if moves and re.search(r"cd|pushd|popd|['\"\\]", self._line.text(node)):  # Any later command may be a call.
            self._is_usual, scope.cwd = False, None
        variable, values = node.child_by_field_name("variable"), node.children_by_field_name("value")
        words = [word for value in values for word in self._expand(self._line.text(value), scope)]
        rounds: list[str | None] = [word.text for word in words if word.is_known and node.children[0].type == "for"]
        if not rounds or len(rounds) < len(words):
            rounds.append(None)
        if unfollowed := next((word for word in words if word.obstacle), None):
            raise NotUnderstood(
                f"What `{shorten(unfollowed.text, 60)}` stands for cannot be told: {unfollowed.obstacle}"
            )
        for value in values:
            self._visit(value, scope, "none", [])
        listed = set(values)
        others = [part for part in node.named_children if part not in listed]
        for text in rounds:
            for cwd in (None,) if moves else (scope.cwd, None):
                inner = _Scope(cwd, dict(scope.variables))
                if variable:
                    scope.variables.pop(name := self._line.text(variable), None)
                    self._bind(inner, name, text, self._loop_variables[name])
                for part in others:
                    if part.type == "do_group":
                        self._sequence(part, inner, "none", is_sure=True)
                    else:
                        self._statement(part, inner, "none", is_sure=False)
                if inner.cwd == cwd:
                    break
                scope.cwd = None

    def _within(self, node: Node, scope: _Scope) -> None:
        """The substitutions in a word."""
        for part in node.named_children:
            self._visit(part, scope.copy(), "none", [])

    def _written(self, nodes: list[Node]) -> list[str]:
        """The words that these nodes are. Two with no space between them are one."""
        words, end = list[str](), -1
        for node in sorted(nodes, key=lambda node: node.start_byte):
            text = self._line.text(node)
            words += [words.pop() + text if node.start_byte == end else text]
            end = node.end_byte
        return words

    def _require_one_line(self, nodes: list[Node]) -> None:
        for one, other in pairwise(nodes):
            if not _BETWEEN_WORDS.fullmatch(self._line.between(one.end_byte, other.start_byte)):
                raise self._line.unclear(one.end_byte)

    def _redirect(self, redirects: list[Node], scope: _Scope, arguments: list[Node] | None) -> list[Effect]:
        """Words after a redirection's file are added to `arguments`. With none, the effects are added at once."""
        effects = []
        for node in redirects:
            extra = node.children_by_field_name("argument")
            if node.type == "file_redirect":
                self._require_one_line(node.children)
                targets = node.children_by_field_name("destination")
                operator = next(child.type for child in node.children if not child.is_named)
                own = 0 if operator.endswith("-") else 1
                while own and own < len(targets) and targets[own].start_byte == targets[own - 1].end_byte:
                    own += 1
                effects += self._opened(operator, targets[:own], scope) if targets[:own] else []
                extra = targets[own:]
            elif node.type == "herestring_redirect":
                self._require_one_line(node.children)
            nested = [child for child in node.named_children if child.type in _REDIRECTS]
            effects += self._redirect(nested, scope, arguments)
            seen = {*nested, *extra}
            for child in node.named_children:
                if child not in seen and not self._follows_here_document(child):
                    self._visit(child, scope.copy(), "none", [])
            if extra and arguments is None:
                raise self._line.unclear(extra[0].start_byte)
            (arguments if arguments is not None else []).extend(extra)
        if arguments is None:
            self._add(effects)
            self._after_here_documents(redirects, scope)
        return [] if arguments is None else effects

    def _follows_here_document(self, node: Node) -> bool:
        """The rest of the line, after `|`, `&&` or `||`, is a child of its here-document."""
        parent = node.parent
        is_rest = parent and (node.type == "pipeline" or node == parent.child_by_field_name("right"))
        return bool(is_rest and parent and parent.type == "heredoc_redirect")

    def _after_here_documents(self, redirects: list[Node], scope: _Scope) -> None:
        for child in (child for node in redirects for child in node.named_children):
            if self._follows_here_document(child):
                self._statement(child, scope, "none", is_sure=False)

    def _opened(self, operator: str, target: list[Node], scope: _Scope) -> list[Effect]:
        if target[0].type == "process_substitution":
            return []
        (written,) = self._written(target)
        words = self._expand(written, scope)
        if len(words) != 1 or not words[0].is_known:
            raise self._line.unclear(target[0].start_byte, "redirects to a file that is known only when it runs")
        name = words[0].text
        if operator in (">&", "<&") and re.fullmatch(r"[0-9]*-?", name):
            return []
        if socket := re.fullmatch(r"/dev/(?:tcp|udp)/([^/]+)/0*([0-9]{1,5})?(.*)", name, re.DOTALL):
            return [on_host(socket[1], int(socket[2] or 0))]
        return self._files(scope).on("write" if ">" in operator else "read", words[0])

    def _command(self, node: Node, scope: _Scope, status: Status, outer: list[Node]) -> bool:
        parts = [child for child in node.children if child.type != "comment"]
        self._require_one_line(parts + outer)
        redirects = [part for part in parts if part.type in _REDIRECTS] + outer
        before = ("variable_assignment",) if node.type == "command" else ()
        prefixes = [part for part in parts if part.type in before]
        arguments = [part for part in parts if part.type not in _REDIRECTS and part.type not in before]
        opened = self._redirect(redirects, scope, arguments)
        for part in (*prefixes, *arguments):
            if part.type == "subshell":
                raise self._line.unclear(part.start_byte)
            self._visit(part, scope.copy(), "none", [])
        written = self._written(arguments)
        if _KEYWORD.fullmatch(written[0]) or re.search(r"[*?]|\[.", written[0]) or re.match(r"\w+\+?=", written[0]):
            raise self._line.unclear(node.start_byte)
        words = [word for text in written for word in self._expand(text, scope)]
        has_rest = any(self._follows_here_document(child) for part in redirects for child in part.named_children)
        is_certain = self._run(words, scope, "none" if has_rest else status, opened) if words else True
        self._after_here_documents(redirects, scope)
        return is_certain

    def _run(self, words: list[Word], scope: _Scope, status: Status, opened: list[Effect]) -> bool:
        typed, arguments = words[0].text, words[1:]
        self._spend(words)
        name = os.path.basename(typed)
        if not words[0].is_known:
            raise NotUnderstood(f"The program `{shorten(typed, 60)}` is known only when the line runs. Write it out")
        is_plain = name in UTILITIES or name in programs.BUILTINS or name in programs.WITH_OPERANDS
        if arguments and not (arguments[0].is_known or is_plain or re.match(r"-\w", arguments[0].text)):
            raise NotUnderstood(f"The first argument of `{name}` is known only when the line runs. Write it out")
        command = on_program(words, scope.cwd, self._machine)
        name = command.input["program"] if command.action == "shell:exec" else name
        self.whole.may_end_early |= name in _ENDING
        self._add([command], status)
        self._add(opened)
        self._add(operands.effects_of(name, arguments, self._files(scope)))
        for method, url in programs.fetches_of(name, arguments):
            self._add(on_url(method, url))
        is_builtin, is_certain = typed == name, True
        if is_builtin and name in _MOVING:
            is_certain = self._change_directory(name, arguments, scope) and not opened
        if name in _ASSIGNING and (name != "printf" or (arguments[:1] and arguments[0].text.startswith("-v"))):
            said = " ".join(word.text for word in arguments)
            scope.variables = {
                key: text for key, text in scope.variables.items() if f"${key}" in said or key not in said
            }
        texts = {word.text for word in arguments}
        shares = name in _SHARING_STATUS and not any(re.fullmatch(r"!|--help|--version|-[^\Wn]*n\w*", t) for t in texts)
        for started in programs.started_by(name, arguments):
            inner = scope if is_builtin and name in ("eval", "builtin", "command", "time") else scope.copy()
            if (name == "trap" and self._moves) or not texts.isdisjoint(("-execdir", "-okdir")):
                inner.cwd = None
            if isinstance(started, str):
                inner.variables = {
                    key: text for key, text in inner.variables.items() if name == "eval" or key == "HOME"
                }
                is_bash = self._is_bash if name in ("eval", "trap") else name in ("bash", "zsh")
                _Reader(started, self._machine, self, is_bash).read(inner, status if shares else "none")
            elif started:
                is_certain &= self._run(started, inner, status if shares else "none", [])
        return is_certain

    def _change_directory(self, name: str, arguments: list[Word], scope: _Scope) -> bool:
        home = self._expand("~" if name == "cd" else "$OLDPWD", scope)
        target, *others = [word for word in arguments if word.text != "--"] or home
        is_clear = target.is_known and not others and target.text[:1] not in "-+" and self._is_usual
        if not is_clear or not (scope.cwd or target.text.startswith("/")):
            scope.cwd = None
            return True
        scope.cwd = os.path.normpath(os.path.join(scope.cwd or "/", target.text))
        return self._files(scope).is_directory(scope.cwd)


def effects_of(line: str, cwd: str | None, machine: AgentMachine, is_bash: bool) -> list[Effect]:
    try:
        reader = _Reader(line, machine, None, is_bash)
        reader.read(_Scope(cwd, {"HOME": machine.home}), "any")
    except RecursionError:
        raise NotUnderstood(
            f"With all that it starts, the command is nested over the limit of {MAX_DEPTH} levels. Split it"
        ) from None
    last = max((at for at, effect in enumerate(reader.whole.effects) if effect.action.startswith("shell:")), default=0)
    # Later commands must be judged by what earlier ones touch, and what is read may be shown before the line ends.
    return [
        structs.replace(
            effect,
            ends="at once"
            if effect.action == "fs:read" or (at < last and "operation" in effect.input)
            else effect.ends,
            shares_status="none" if reader.whole.may_end_early else effect.shares_status,
        )
        for at, effect in enumerate(reader.whole.effects)
    ]
