"""A program's arguments as options and operands, by the rules of `getopt_long`."""

from ingest.tools.call import NotUnderstood
from ingest.tools.words import Word

_MAX_GROUP = 1000


class Options(dict[str, list[Word]]):
    """Every value of each option, by its letter or its long name. Methods take names with spaces between."""

    def has(self, names: str) -> bool:
        """A long name may have been cut short."""
        return any(name[:end] in self for name in names.split() for end in (len(name), *range(2, len(name))))

    def given(self, names: str) -> list[Word]:
        return [word for name in names.split() for word in self.get(name, ()) if word.text != "-"]


def split(arguments: list[Word], valued: str, in_order: bool = False, attached: str = "") -> tuple[Options, list[Word]]:
    """The options, and the operands. If `in_order`, the first operand ends the options.

    `valued` has the options that take a value: letters, then long names, with spaces between. The letters in
    `attached` take only the rest of their word, as in `sed -i.bak`.
    """
    letters, *names = valued.split(" ")
    options, operands, rest = Options(), list[Word](), iter(arguments)
    for word in rest:
        text = word.text
        if text == "--":
            operands += rest
        elif not text.startswith("-") or text == "-":
            operands += [word, *rest] if in_order else [word]
        elif text.startswith("--"):
            name, equals, value = text[2:].partition("=")
            name = name if name in names else next((full for full in names if full.startswith(name)), name)
            is_apart = name in names and not equals
            options.setdefault(name, []).append(next(rest, Word("")) if is_apart else word._replace(text=value))
        else:
            for at, letter in enumerate(text[1:], 2):
                if at - 1 > _MAX_GROUP:
                    raise NotUnderstood(
                        f"A group of options is over the limit of {_MAX_GROUP:,} letters. Put `--` before such text"
                    )
                if letter in letters or letter in attached:
                    is_apart = letter in letters and not text[at:]
                    own = next(rest, Word("")) if is_apart else word._replace(text=text[at:])
                    options.setdefault(letter, []).append(own)
                    break
                options.setdefault(letter, [])
    return options, operands
