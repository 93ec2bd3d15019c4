"""The arguments of each program that copies, moves, links, removes, edits or searches files."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from functools import partial

from msgspec import structs

from ingest.paths import within
from ingest.tools import programs
from ingest.tools.effects import REMOVING
from ingest.tools.files import Effects, Files, admitted, names_a_file
from ingest.tools.finding import Find, Found
from ingest.tools.globs import globs_by_folder, picked
from ingest.tools.options import Options, split
from ingest.tools.words import Word

_COPYING = "St suffix target-directory"
_SYNCING = "efBTM rsh filter exclude include exclude-from include-from files-from chmod chown port timeout bwlimit"
_IN_PLACE = "i I in-place"
_SEARCHES = ("grep", "egrep", "fgrep", "rg")
_COMPRESSORS = {"gzip": ".gz", "bzip2": ".bz2", "xz": ".xz"}
_CHARS_TO_A_LOOKUP = 100


def _texts(words: Iterable[Word]) -> list[str]:
    return [word.text for word in words if word.is_known]


def _inside(folder: Word, source: Word, name: str) -> Word:
    return Word(f"{folder.text}/{name}", folder.is_known and source.is_known, folder.obstacle)


def _pairs(files: Files, options: Options, operands: list[Word]) -> list[tuple[Word, Word]]:
    """Each source of `cp` or its like, with its new name."""
    folders = options.given("t target-directory")[-1:]
    if len(operands := operands + folders) < 2:  # One word may stand for several when the line runs.
        return [(word, Word("")) for word in operands]
    *sources, last = operands
    if not (folders or sources[1:]):
        is_into = last.is_known and files.receives(last.text, sources[0].text)
        is_into |= last.text.endswith("/") and files.kind(sources[0]) != "directory"
        if not is_into or options.has("T no-target-directory"):
            return [(sources[0], last)]
    names = (word.text if options.has("parents") else os.path.basename(word.text.rstrip("/")) for word in sources)
    return [(source, _inside(last, source, name)) for source, name in zip(sources, names, strict=True)]


def _cp(files: Files, arguments: list[Word]) -> Effects:
    options, operands = split(arguments, _COPYING)
    for source, new in _pairs(files, options, operands):
        if options.has("s symbolic-link"):
            yield from files.symbolic_link(source, new)
        yield from files.copy(source, new, is_deep=options.has("r R a recursive archive"))
        if options.has("l link"):
            yield from admitted(files.on("write", source))
        if options.has("s l symbolic-link link"):
            yield from files.on_contents("write", source, ["file"])


def _mv(files: Files, arguments: list[Word]) -> Effects:
    for source, new in _pairs(files, *split(arguments, _COPYING)):
        yield from files.move(source, new)


def _ln(files: Files, arguments: list[Word]) -> Effects:
    options, operands = split(arguments, _COPYING)
    if len(operands) == 1 and not options.has("t target-directory"):
        options["t"] = [Word(".")]
    if options.has("n h no-dereference") and operands and files.kind(operands[-1]) == "link":
        options["T"] = []
    for source, new in _pairs(files, options, operands):
        if options.has("f force"):
            yield from files.replace(new)
        if options.has("s symbolic"):
            yield from files.symbolic_link(source, new, is_from_here=options.has("r relative"))
        else:
            yield from files.hard_link(source, new)


def _install(files: Files, arguments: list[Word]) -> Effects:
    options, operands = split(arguments, f"gmo{_COPYING} group mode owner")
    if options.has("d directory"):
        yield from (effect for word in operands for effect in files.make_directory(word))
        return
    for source, new in _pairs(files, options, operands):
        yield from (*files.on("read", source), *files.replace(new), *files.create(new))


def _rsync(files: Files, arguments: list[Word]) -> Effects:
    options, operands = split(arguments, _SYNCING)
    if len(operands) < 2 or options.has("n dry-run list-only"):
        return
    *sources, last = (word._replace(is_known=False) if re.match(r"[^/]*:", word.text) else word for word in operands)
    is_deep = options.has("r a recursive archive")
    deletes = is_deep and any(re.match(r"del(ete|$)", option) for option in options)
    # Where another option could let an excluded file back in, every file counts.
    is_plain = options.keys().isdisjoint(("f", "filter", "include", "include-from", "delete-excluded"))
    left_out = _texts(options.given("exclude")) if is_plain else []
    for source in sources:
        name = source.text if options.has("R relative") else os.path.basename(source.text)
        if files.is_left_out(name, left_out):
            continue
        is_into = sources[1:] or last.text.endswith("/") or files.kind(source) == "directory"
        is_into = is_into or (last.is_known and files.receives(last.text, source.text))
        new = _inside(last, source, name) if name and is_into else last
        yield from files.copy(source, new, is_deep, left_out)
        if deletes and names_a_file(new):
            copy = files.place(new.text)
            for path, kind in files.beneath(copy, left_out=left_out):
                if not files.kind(_inside(source, source, path)):
                    yield from files.on_entry(REMOVING[kind], copy, path)
        if options.has("remove-source-files") and files.kind(source) == "directory":
            yield from files.on_contents("delete", source, ["file", "link"])
        elif options.has("remove-source-files"):
            yield from files.remove(source)


def _rm(files: Files, arguments: list[Word]) -> Effects:
    options, operands = split(arguments, "")
    is_deep = options.has("r R recursive")
    return (effect for word in operands for effect in files.remove(word, is_deep))


def _shred(files: Files, arguments: list[Word]) -> Effects:
    options, operands = split(arguments, "ns iterations size random-source")
    for word in operands:
        yield from files.on("write", word)
        if options.has("u remove"):
            yield from files.remove(word)


def _dd(files: Files, arguments: list[Word]) -> Effects:
    for word in arguments:
        if word.text.startswith(("if=", "of=")):
            yield from files.on("read" if word.text[0] == "i" else "write", word._replace(text=word.text[3:]))


def _compress(suffix: str, files: Files, arguments: list[Word]) -> Effects:
    options, operands = split(arguments, "ST suffix threads")
    for word in operands:
        yield from files.on("read", word)
        if not options.has("c t l stdout test list"):
            name = word.text.removesuffix(suffix) if options.has("d decompress") else word.text + suffix
            yield from files.on("write", word._replace(text=name))
            if not options.has("k keep"):
                yield from files.remove(word)


def _chmod(program: str, files: Files, arguments: list[Word]) -> Effects:
    options, operands = programs.usage_of(program, arguments)
    for word in operands if options.has("R recursive") else ():
        yield from files.on_contents("chmod", word, ["file", "directory"])


def _sed(files: Files, arguments: list[Word]) -> Effects:
    options, operands = programs.usage_of("sed", arguments)
    suffixes = options.given(_IN_PLACE)
    for word in operands if options.has(_IN_PLACE) else ():
        yield from files.edit(word, suffixes)


def _awk(files: Files, arguments: list[Word]) -> Effects:
    options, operands = programs.usage_of("awk", arguments)
    for word in operands if "inplace" in _texts(options.given("i include")) else ():
        yield from admitted(files.edit(word, []))


def _perl(files: Files, arguments: list[Word]) -> Effects:
    options, operands = split(arguments, "eEI", in_order=True, attached="iMmFCdDxr")
    for word in operands[0 if options.has("e E") else 1 :] if options.has("i n p") else ():
        yield from files.on("read", word)
        if options.has("i"):
            yield from files.edit(word, options["i"])


def _search(program: str, files: Files, arguments: list[Word]) -> Effects:
    """What `grep -r` or `rg` reads in a directory, as far as the command singles it out.

    A hook cannot deny one file and let the rest be searched, as the sandbox does. Were every file a request, one
    forbidden file would stop each search of the project.
    """
    options, operands = programs.usage_of(program, arguments)
    if "files" in options if program == "rg" else not options.has("r R recursive"):
        return
    given = _texts(options.given("g glob" if program == "rg" else "include"))
    left_out = _texts(options.given("exclude exclude-dir")) + [text[1:] for text in given if text.startswith("!")]
    patterns = [text for text in given if not text.startswith("!")]
    for word in operands or ([Word(".")] if patterns else []):
        if files.kind(word, follows=True) != "directory":
            continue
        place = files.place(word.text)
        if not patterns and not within(files.cwd or "/", files.absolute(word.text)):
            for path, kind in files.beneath(place, depth=1, left_out=[".*", *left_out]):
                yield from files.on_entry("list" if kind == "directory" else "read", place, path)
        for folder, globs in (item for text in patterns for item in globs_by_folder(text, files.lookups).items()):
            start = place if folder == "." else files.place(folder)
            for path in picked(globs, start.real, files.machine, files.lookups):
                if not files.is_left_out(path, left_out):
                    yield from files.on_entry("read", start, path)


def _walk(files: Files, start: str, depth: int | None, weight: int) -> Iterator[tuple[Found, int]]:
    place, is_empty = files.place(start, follows=False), files.machine.is_empty
    yield Found(start, files.machine.kind(place.real) or "directory", partial(is_empty, place.real)), 0
    for path, kind in files.beneath(place, depth):
        files.lookups.spend(weight)
        yield Found(os.path.join(start, path), kind, partial(is_empty, f"{place.real}/{path}")), 1 + path.count("/")


def _is_followed(words: list[Word], picks_by_name: bool) -> bool:
    """For a command of `find`'s. One that only reads is a search, so it counts only for files picked by name."""
    program = os.path.basename(words[0].text) if words else ""
    if program in programs.WITH_OPERANDS:
        uses = {use for use, _ in programs.files_of(program, words[1:], lambda _: False)}
        is_edit = program in ("sed", "awk") and programs.usage_of(program, words[1:])[0].has(_IN_PLACE)
        return picks_by_name or is_edit or not uses <= {"read", "list"}
    return program in _READERS and program != "find"


def _find(files: Files, arguments: list[Word]) -> Effects:
    find, weight = Find(arguments), sum(len(word.text) + 5 for word in arguments) // _CHARS_TO_A_LOOKUP
    followed = {node for node in find.commands if _is_followed([*node.words], find.picks_by_name)}
    for start in filter(names_a_file, find.starts if find.deletes or followed else ()):
        for node, found in find.actions(_walk(files, start.text, find.most_depth, weight)):
            if node.name == "-delete" and found.path != ".":
                yield from files.remove(Word(found.path))
            elif node in followed:
                there, path = files, found.path
                if node.name.endswith("dir"):
                    there = structs.replace(files, cwd=files.absolute(os.path.dirname(path)))
                    path = f"./{os.path.basename(path)}"
                files.lookups.spend(sum(word.text.count("{}") for word in node.words))
                program, *rest = (word._replace(text=word.text.replace("{}", path)) for word in node.words)
                yield from effects_of(os.path.basename(program.text), rest, there)


def _pathspec(files: Files, word: Word) -> Iterator[Word]:
    """Git matches a pattern by itself, and its `*` matches `/` too."""
    fixed, *rest = re.split(r"[*?\[]", word.text, maxsplit=1)
    if not (word.is_known and rest):
        yield word
        return
    folder = os.path.dirname(fixed)
    for path, kind in files.beneath(files.place(folder or "."), left_out=[".git"]):
        if kind != "directory" and fnmatchcase(name := os.path.join(folder, path), word.text):
            yield Word(name)


def _git_restore(files: Files, words: list[Word], may_be_branch: bool) -> Effects:
    """In a directory, only what differs is written, which cannot be told here."""
    for word in words if files.cwd or not may_be_branch else ():
        for each in _pathspec(files, word):
            kind = files.kind(each)
            if kind != "directory" and (kind or not may_be_branch):
                yield from files.on("write", each)


def _git(files: Files, arguments: list[Word]) -> Effects:
    options, words = split(arguments, "Cc git-dir work-tree namespace", in_order=True)
    if not words or words[0].text not in ("mv", "rm", "restore", "checkout"):
        return
    for folder in options.given("C"):
        is_clear = folder.is_known and (files.cwd or folder.text.startswith("/"))
        files = structs.replace(files, cwd=files.absolute(folder.text) if is_clear else None)
    command, *arguments = words
    options, operands = split(arguments, "sbB source")
    if options.has("n dry-run cached") or (options.has("S staged") and not options.has("W worktree")):
        return
    if command.text == "mv":
        yield from _mv(files, [Word("--"), *operands])
    elif command.text == "rm":
        for word in operands:
            yield from (effect for each in _pathspec(files, word) for effect in files.remove(each, "r" in options))
    elif Word("--") in arguments:
        yield from _git_restore(files, arguments[arguments.index(Word("--")) + 1 :], may_be_branch=False)
    else:
        yield from _git_restore(files, operands, may_be_branch=command.text == "checkout")


_READERS: dict[str, Callable[[Files, list[Word]], Effects]] = {
    **{name: partial(_search, name) for name in _SEARCHES},
    **{name: partial(_compress, suffix) for name, suffix in _COMPRESSORS.items()},
    **{name: partial(_chmod, name) for name in ("chmod", "chown", "chgrp")},
    **dict.fromkeys(("rm", "unlink"), _rm),
    **dict.fromkeys(("ln", "link"), _ln),
    **dict.fromkeys(("perl", "ruby"), _perl),
    "awk": _awk,
    "cp": _cp,
    "dd": _dd,
    "find": _find,
    "git": _git,
    "install": _install,
    "mv": _mv,
    "rsync": _rsync,
    "sed": _sed,
    "shred": _shred,
}
_ADMITTED = ("chgrp", "chown", "dd", "find", "git", "install", "link", "perl", "rsync", "ruby", "shred", *_COMPRESSORS)
"""A policy may allow these by their command alone, so their requests on files need no `permit`."""


def _effects(program: str, arguments: list[Word], files: Files) -> Effects:
    for use, word in programs.files_of(program, arguments, files.is_directory):
        yield from files.make_directory(word) if use == "mkdir" else files.on(use, word)
    if program in _READERS:
        yield from _READERS[program](files, arguments)


def effects_of(program: str, arguments: list[Word], files: Files) -> Effects:
    effects = _effects(program, arguments, files)
    return admitted(effects) if program in _ADMITTED else effects
