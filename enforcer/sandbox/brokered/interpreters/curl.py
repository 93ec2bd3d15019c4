"""`curl`: the host's own, in a sandbox with no access to governed files.

The files that its options name are read and written here, by decisions, and it gets copies in the run's `/tmp`.
"""

import os
import re
from contextlib import suppress
from urllib.parse import urlsplit

from enforcer.sandbox.brokered.interpreters import host
from enforcer.sandbox.brokered.interpreters.call import Invocation

_VALUED_LETTERS = "AbcCdDeEFHKmoPQrtTuUwxXyYz"
_AFTER_AT = ("-d", "-H", "-w", "--data", "--data-ascii", "--data-binary", "--json", "--header", "--write-out")
# The first group of each is the name of a file to read.
_READ = {
    **dict.fromkeys(_AFTER_AT, r"@(.+)"),
    **dict.fromkeys(("-F", "--form"), r"[^=]*=[@<]([^;,]+).*"),
    **dict.fromkeys(("-T", "--upload-file", "-K", "--config", "--cacert"), r"(.+)"),
    **dict.fromkeys(("-b", "--cookie"), r"([^=]+)"),
    "--data-urlencode": r"[^=@]*@(.+)",
}
_WRITTEN = ("-o", "--output", "-D", "--dump-header", "-c", "--cookie-jar")
_CANNOT_READ, _CANNOT_WRITE = 26, 23


def _apart(words: list[str]) -> list[str]:
    """With `-sSofile` as `-s -S -o file`."""
    found, is_value = list[str](), False
    for word in words:
        if is_value or not re.match(r"-[A-Za-z0-9#]", word):
            found.append(word)
            is_value = not is_value and word in (*_READ, *_WRITTEN, "--data-raw", "--form-string", "--user")
            continue
        end = next((at + 1 for at, letter in enumerate(word) if letter in _VALUED_LETTERS), len(word))
        found += [f"-{letter}" for letter in word[1:end]] + [word[end:]] * bool(word[end:])
        is_value = word[end - 1] in _VALUED_LETTERS and not word[end:]
    return found


async def run(call: Invocation) -> int:
    files, words, results = call.files, _apart(call.argv[1:]), dict[str, str]()
    files.change("mkdir", f"/tmp/.curl-{(name := os.urandom(8).hex())}")
    folder = files.examine(f"/tmp/.curl-{name}")[1]
    if {"-O", "--remote-name"} & {*words}:
        remote = os.path.basename(urlsplit(next((word for word in words if "://" in word), "")).path)
        words = [part for word in words for part in (["-o", remote] if word in ("-O", "--remote-name") else [word])]
    try:
        for at, (option, value) in enumerate(zip(["", *words], [*words], strict=False)):
            if value == "-" or value.startswith("/dev/"):
                continue
            if option in _WRITTEN:
                words[at], results[f"{folder}/{at}"] = f"{folder}/{at}", value
            elif option in _READ and (found := re.fullmatch(_READ[option], value, re.DOTALL)) and found[1] != "-":
                try:
                    data = files.read(call.path(found[1]))
                except OSError as error:
                    return await call.fail(f"({_CANNOT_READ}) cannot read {found[1]}: {error.strerror}", _CANNOT_READ)
                files.change("mkdir", f"{folder}/{at}")
                files.replace(copy := f"{folder}/{at}/{os.path.basename(found[1])}", data)
                words[at] = value[: found.start(1)] + copy + value[found.end(1) :]
        status = await host.run(call, ["curl", *words])
        for copy, name in results.items():
            try:
                if files.mode(copy):
                    files.replace(call.path(name), files.read(copy))
            except OSError as error:
                status = await call.fail(f"({_CANNOT_WRITE}) cannot write {name}: {error.strerror}", _CANNOT_WRITE)
        return status
    finally:
        with suppress(OSError):
            files.remove(folder, True)
