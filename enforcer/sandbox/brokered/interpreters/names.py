"""The commands that the worker runs itself, so that what they do to files is decided. The supervisor reads this too."""

SHELLS = ("bash", "sh", "zsh", "dash")
PYTHONS = ("python", "python3")
ALIASES = (*SHELLS[:3], *PYTHONS)
EXTRAS = ("env", "nice", "nohup", "timeout", "touch", "ln", "mv", "mkdir", "rmdir", "tee", "curl")


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


WITHOUT_INPUT = _words(
    "[ arch basename chmod cp date dirname du echo expr false find id ls mktemp nproc printenv printf pwd "
    "readlink realpath rm seq sleep stat test tree true truncate uname unlink which whoami yes"
)
"""Those of bashkit's that read no standard input."""
FILTERS = _words(
    "awk b2sum base32 base64 basenc bc bunzip2 bzcat bzip2 cat cksum cmp column comm cut dd diff egrep expand factor "
    "fgrep file fmt fold grep gunzip gzip head hexdump iconv join jq less md5sum more nl numfmt od paste patch pr rev "
    "rg sed sha1sum sha224sum sha256sum sha384sum sha512sum shasum shuf sort split strings sum tac tail tar tr "
    "tsort unexpand uniq unzip wc xargs xxd zip"
)
INSIDE = WITHOUT_INPUT | FILTERS | {*SHELLS, *PYTHONS, *EXTRAS}
