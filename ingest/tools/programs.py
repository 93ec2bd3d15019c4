"""What the common utilities say in their arguments: the files that they touch, and the commands that they start."""

import os
import re
import string
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Literal, NamedTuple, TypeAlias

from ingest.tools.call import NotUnderstood
from ingest.tools.options import Options, split
from ingest.tools.words import Word

Use: TypeAlias = Literal["read", "list", "write", "mkdir", "symlink", "chmod", "delete", "rmdir", "move"]

SHELLS = ("sh", "bash", "dash", "zsh")
_BUILTINS = (
    ": . [ alias bg break builtin cd command continue declare dirs disown eval exec exit export false fg getopts hash "
    "jobs kill let local mapfile popd pushd read readarray readonly return set shift shopt source time times trap "
    "type typeset ulimit umask unalias unset wait"
)
BUILTINS = frozenset(_BUILTINS.split())


class _Usage(NamedTuple):
    uses: tuple[Use, ...]
    valued: str = ""
    """The options that take a value: letters, then long names, with spaces between."""
    script: str | None = None
    """If set, the first operand is not a file, unless one of these options is given."""
    named: str = ""
    """The options whose value is a file to read."""
    attached: str = ""


_READS: tuple[Use, ...] = ("read",)
_GREP = _Usage(_READS, "efmABCdD regexp file include exclude exclude-dir max-count", "e f regexp file", named="f file")
_FILES = {
    **dict.fromkeys(("cat", "tac", "wc", "less", "more", "md5sum", "sha1sum", "sha256sum", "cmp"), _Usage(_READS)),
    **dict.fromkeys(("head", "tail"), _Usage(_READS, "nc lines bytes")),
    **dict.fromkeys(("grep", "egrep", "fgrep"), _GREP),
    "rg": _GREP._replace(valued="efmABCgtTr regexp file max-count glob type replace", script="e f regexp file files"),
    **dict.fromkeys(("source", "."), _Usage(_READS)),
    "base64": _Usage(_READS, "w"),
    "cut": _Usage(_READS, "bcdf delimiter fields"),
    "diff": _Usage(_READS, "CUxI exclude label"),
    "nl": _Usage(_READS, "bdfhilnsvw"),
    "od": _Usage(_READS, "AjNt"),
    "sort": _Usage(_READS, "kotST key output"),
    "strings": _Usage(_READS, "net"),
    "xxd": _Usage(_READS, "cglos"),
    "awk": _Usage(_READS, "Ffvi include", "f", named="f"),
    "jq": _Usage(_READS, " indent", "f from-file slurpfile rawfile"),
    "sed": _Usage(_READS, "efl expression file", "e f expression file", named="f file", attached="iI"),
    "ls": _Usage(("list",), "ITw"),
    "tee": _Usage(("write",)),
    "touch": _Usage(("write",), "drt"),
    "truncate": _Usage(("write",), "sr size reference"),
    "mkdir": _Usage(("mkdir",), "m mode"),
    "chmod": _Usage(("chmod",), "", "reference r w x"),
    **dict.fromkeys(("chown", "chgrp"), _Usage(("chmod",), " from", "reference")),
    "rmdir": _Usage(("rmdir",)),
}
WITH_OPERANDS = frozenset(_FILES)
# Programs that start the rest of their arguments: the options that take a value, and how many operands come first.
_WRAPPERS = {
    **dict.fromkeys(("builtin", "busybox", "command", "nohup", "setsid"), ("", 0)),
    "doas": ("uC", 0),
    "env": ("u unset", 0),
    "exec": ("a", 0),
    "nice": ("n adjustment", 0),
    "stdbuf": ("ioe input output error", 0),
    "sudo": ("ugCprtTU user group", 0),
    "time": ("fo format output", 0),
    "timeout": ("sk signal kill-after", 1),
    "xargs": ("adEILnPs arg-file delimiter max-args max-procs max-chars", 0),
}
# With these options, a wrapper starts something else, or elsewhere, than its arguments seem to say.
_UNFOLLOWED = {"env": "S C split-string chdir", "sudo": "s i D R h shell login chdir chroot", "doas": "s"}
# With such an argument, these builtins run a command, or change what a later word means.
_HIDING = {
    "alias": tuple(string.ascii_letters + "_"),
    "enable": ("-",),
    "hash": ("-p",),
    "jobs": ("-x",),
    **dict.fromkeys(("mapfile", "readarray", "compgen", "complete"), ("-C",)),
}
# The options of `curl` and `wget` that take a value, and those of them that name a file to send or to write.
_FETCHERS = {
    "curl": (
        "AbcCdDeEFHKmoPQrtTuUwxXyYz url request header data data-binary data-raw data-urlencode json form output "
        "upload-file user user-agent max-time connect-timeout retry write-out proxy",
        "T upload-file",
        "o output",
    ),
    "wget": (
        "OoPtTUe method header post-data post-file output-document tries timeout",
        "post-file",
        "O output-document",
    ),
}
_FROM_INPUT = Word("<its input>", is_known=False)


def _files_of_fetch(program: str, arguments: list[Word]) -> Iterator[tuple[Use, Word]]:
    valued, sent, written = _FETCHERS[program]
    options = split(arguments, valued)[0]
    named = (re.fullmatch(r"(?:-[A-Za-z]*d|[^=@\s]*=)?@([^;]++)(?s:.*)", w.text) for w in arguments if w.is_known)
    yield from (("read", Word(found[1])) for found in named if found and found[1] != "-")
    yield from (("read", file) for file in options.given(sent))
    yield from (("write", file) for file in options.given(written))


def usage_of(program: str, arguments: list[Word]) -> tuple[Options, list[Word]]:
    """The options of one of `WITH_OPERANDS`, and those operands that are files."""
    usage = _FILES[program]
    if program == "jq":  # These take a name and a value.
        given = {
            at + after for at, word in enumerate(arguments) if word.text in ("--arg", "--argjson") for after in (1, 2)
        }
        arguments = [word for at, word in enumerate(arguments) if at not in given]
    options, operands = split(arguments, usage.valued, attached=usage.attached)
    if program == "sed":  # BSD's takes its suffix apart, as in `-i ''`.
        operands = [word for word in operands if word.text] if operands[2:] or "e" in options else operands
    if usage.script is not None and options.keys().isdisjoint(usage.script.split()):
        operands = operands[1:]
    operands = operands[:1] if program in ("source", ".") else operands
    if not operands and "grep" in program and options.has("r R recursive"):
        operands = [Word(".")]
    return options, [word for word in operands if word.text != "-"]


def files_of(program: str, arguments: list[Word], is_directory: Callable[[str], bool]) -> Iterator[tuple[Use, Word]]:
    """For the programs that do the same to each file that they are given."""
    if program in _FETCHERS:
        yield from _files_of_fetch(program, arguments)
    if not (usage := _FILES.get(program)):
        return
    options, operands = usage_of(program, arguments)
    yield from (("read", file) for file in options.given(usage.named))
    yield from ((use, operand) for operand in operands for use in usage.uses)
    if program == "diff" and len(operands) == 2 and all(word.is_known for word in operands):
        for file, folder in (operands, operands[::-1]):
            if is_directory(folder.text) and not is_directory(file.text):
                yield "read", Word(f"{folder.text}/{os.path.basename(file.text)}")
    yield from (("write", file) for file in options.given("o output" if program == "sort" else ""))


def fetches_of(program: str, arguments: list[Word]) -> Iterator[tuple[str, str]]:
    """Each method and URL."""
    if program not in _FETCHERS:
        return
    valued = _FETCHERS[program][0]
    options, operands = split(arguments, valued)
    # After a long option that is not known here, a word may be its value.
    doubtful = {id(word) for flag, word in pairwise(arguments) if flag.text[:2] == "--" and flag.text[2:] not in valued}
    urls = [word for word in operands if "://" in word.text or id(word) not in doubtful] + options.given("url")
    if not (urls or options.keys() & {"version", "V", "help", "h"}) or not all(word.is_known for word in urls):
        raise NotUnderstood(f"Where `{program}` would connect cannot be told. Write the whole URL, with its https://")
    has_body = any(re.fullmatch(r"d|F|data.*|form.*|json|post-.*", name) for name in options)
    method = "POST" if has_body else "PUT" if options.given("T upload-file") and program == "curl" else "GET"
    method = next((word.text for word in reversed(options.given("X request method"))), method)
    yield from ((method, url.text if "://" in url.text else f"http://{url.text}") for url in urls)


def _script(word: Word, program: str) -> str:
    if not word.is_known:
        raise NotUnderstood(f"What `{program}` would run is known only when the line runs. Write it out")
    return word.text


def _shell_script(program: str, arguments: list[Word]) -> Iterator[str]:
    turned = [Word("-" + word.text[1:], word.is_known) if word.text.startswith("+") else word for word in arguments]
    options, operands = split(turned, "oO rcfile init-file", in_order=True)
    if any(re.match(r"-\w*[oO]\w", word.text) for word in turned[: len(turned) - len(operands)]):
        raise NotUnderstood(f"Give `{program}` its `-o` last in a group of options")
    if "c" in options and operands:  # A lone `-` ends the options, as `--` does.
        yield _script(operands[1 if operands[0].text == "-" and operands[1:] else 0], program)
    elif not options.keys().isdisjoint(("version", "help", "n")):
        return
    elif "s" in options or not operands or re.match(r"-$|/dev/|/proc/", _script(operands[0], program)):
        raise NotUnderstood(f"`{program}` would run its input, which cannot be read here. Use `{program} -c`")


def started_by(program: str, arguments: list[Word]) -> Iterator[list[Word] | str]:
    """The commands, and the lines of bash."""
    if program in SHELLS:
        yield from _shell_script(program, arguments)
    elif program in ("eval", "watch"):
        words = split(arguments, "n interval", in_order=True)[1]
        yield " ".join(_script(word, program) for word in words)
    elif program == "trap" and len(words := split(arguments, "", in_order=True)[1]) > 1 and words[0].text != "-":
        yield _script(words[0], program)
    elif program in ("source", ".") and arguments and re.match(r"<\(|/dev/|/proc/", arguments[0].text):
        raise NotUnderstood(f"`{program}` would run another command's output, which cannot be read here")
    elif program == "find":
        yield from _found(arguments)
    elif any(word.text.startswith(_HIDING.get(program, ())) for word in arguments):
        raise NotUnderstood(f"With these arguments of `{program}`, what runs cannot be told. Leave it out")
    elif program in _WRAPPERS:
        yield from _wrapped(program, arguments)


def _unknown_with(mark: str, word: Word) -> Word:
    return word._replace(is_known=word.is_known and mark not in word.text)


def _found(arguments: list[Word]) -> Iterator[list[Word]]:
    words: list[Word] | None = None
    for before, word in pairwise([Word(""), *arguments]):
        if words is None:
            words = [] if word.text in ("-exec", "-execdir", "-ok", "-okdir") else None
        elif word.text == ";" or (before.text, word.text) == ("{}", "+"):
            yield words
            words = None
        else:
            words.append(_unknown_with("{}", word))


def _wrapped(program: str, arguments: list[Word]) -> Iterator[list[Word]]:
    valued, own = _WRAPPERS[program]
    options, words = split(arguments, valued, in_order=True, attached="i" if program == "xargs" else "")
    for name in options:
        unfollowed = _UNFOLLOWED.get(program, "").split()
        if name in unfollowed or any(len(name) > 1 and other.startswith(name) for other in unfollowed):
            raise NotUnderstood(f"What `{program}` would run with the option `{name}` cannot be told. Leave it out")
    if program == "command" and not options.keys().isdisjoint("vV"):
        return
    words = words[own:]
    while words and (
        re.match(r"[^=$`]*=" if program == "env" else r"\w+=", words[0].text) or words[0].text in ("-", "!")
    ):
        del words[0]
    if program == "xargs" and words:
        marks = [word.text or "{}" for name in ("I", "i", "replace") for word in options.get(name, ())]
        words = [_unknown_with(marks[-1], word) for word in words] if marks else [*words, _FROM_INPUT]
    if words:
        yield words
