"""Cedar's four extension types and their spellings. Each parser accepts exactly what Cedar's does."""

import datetime as dt
import re
from collections.abc import Callable

from msgspec import Struct

from ingest.patterns import lazy_pattern

LONG_MIN, LONG_MAX = -(2**63), 2**63 - 1
DAY_MS = 86_400_000

_DECIMAL = lazy_pattern(r"(-?)0*([0-9]{1,19})\.([0-9]{1,4})")
_PREFIX = lazy_pattern(r"0|[1-9][0-9]{0,2}")
_DATETIME = lazy_pattern(
    r"(\d{4})-(\d\d)-(\d\d)(?:T(\d\d):(\d\d):(\d\d)(?:\.(\d{3}))?(?:Z|([+-])(\d\d)(\d\d)))?", re.ASCII
)
_UNITS = {"d": DAY_MS, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
_DURATION = lazy_pattern("(-?)" + "".join(f"(?:0*([0-9]{{1,19}}){unit})?" for unit in _UNITS))
_EPOCH = dt.date(1970, 1, 1).toordinal()
# The calendar repeats every 400 years, which lets Python's dates stand in for year 0.
_ERA_YEARS, _ERA_DAYS = 400, 146_097
_FIRST_MS, _END_MS = -719_528 * DAY_MS, 2_932_897 * DAY_MS


class Decimal(Struct, frozen=True, gc=False):
    ten_thousandths: int

    def __str__(self) -> str:
        whole, fraction = divmod(abs(self.ten_thousandths), 10_000)
        return f"{'-' if self.ten_thousandths < 0 else ''}{whole}.{f'{fraction:04}'.rstrip('0') or '0'}"


class Ip(Struct, frozen=True, gc=False):
    """An address with a prefix length. `bits` is 32 or 128."""

    address: int
    prefix: int
    bits: int

    def within(self, other: "Ip") -> bool:
        spare = other.bits - other.prefix
        return self.bits == other.bits and self.prefix >= other.prefix and (self.address ^ other.address) >> spare == 0

    def __str__(self) -> str:
        import ipaddress

        if self.bits == 32:
            text = str(ipaddress.IPv4Address(self.address))
        elif self.address >> 32 == 0xFFFF:  # Python may write these with dots, which Cedar refuses.
            text = f"::ffff:{self.address >> 16 & 0xFFFF:x}:{self.address & 0xFFFF:x}"
        else:
            text = str(ipaddress.IPv6Address(self.address))
        return text if self.prefix == self.bits else f"{text}/{self.prefix}"


class Datetime(Struct, frozen=True, gc=False):
    milliseconds: int

    def __str__(self) -> str:
        # An offset can put an instant just outside the years 0000 to 9999, and only an offset can spell it again.
        at, zone, widest = self.milliseconds, "Z", DAY_MS - 60_000
        if at < _FIRST_MS:
            at, zone = at + widest, "+2359"
        elif at >= _END_MS:
            at, zone = at - widest, "-2359"
        days, rest = divmod(at, DAY_MS)
        eras, days = divmod(days, _ERA_DAYS)
        moment = dt.datetime(1970, 1, 1) + dt.timedelta(days=days, milliseconds=rest)
        fraction = f".{rest % 1000:03}" if rest % 1000 else ""
        return f"{moment.year + eras * _ERA_YEARS:04}-{moment:%m-%dT%H:%M:%S}{fraction}{zone}"


class Duration(Struct, frozen=True, gc=False):
    milliseconds: int

    def __str__(self) -> str:
        text, rest = "", abs(self.milliseconds)
        for unit, size in _UNITS.items():
            count, rest = divmod(rest, size)
            text += f"{count}{unit}" if count else ""
        return ("-" if self.milliseconds < 0 else "") + (text or "0ms")


Extension = Decimal | Ip | Datetime | Duration


def parse_decimal(text: str) -> Decimal:
    match = _DECIMAL.fullmatch(text)
    if not match:
        raise ValueError("a decimal is digits, a point, and one to four more digits")
    units = int(match[1] + match[2] + match[3].ljust(4, "0"))
    if not LONG_MIN <= units <= LONG_MAX:
        raise ValueError("a decimal is at most 922337203685477.5807")
    return Decimal(units)


def parse_ip(text: str) -> Ip:
    import ipaddress

    host, slash, prefix = text.partition("/")
    try:
        if len(text) > 43 or "%" in host or (":" in host and "." in host):
            raise ValueError
        address = ipaddress.ip_address(host)
        if slash and not (_PREFIX.fullmatch(prefix) and int(prefix) <= address.max_prefixlen):
            raise ValueError
    except ValueError:
        raise ValueError("an address looks like 10.0.0.1, 10.0.0.0/8 or fe80::1") from None
    return Ip(int(address), int(prefix) if slash else address.max_prefixlen, address.max_prefixlen)


def parse_datetime(text: str) -> Datetime:
    match = _DATETIME.fullmatch(text)
    if not match:
        raise ValueError("a datetime looks like 2026-01-31, 2026-01-31T09:00:00Z or 2026-01-31T09:00:00.000+0100")
    year, month, day, hour, minute, second, millis = (int(part or 0) for part in match.groups()[:7])
    zone_hours, zone_minutes = int(match[9] or 0), int(match[10] or 0)
    eras, year = divmod(year, _ERA_YEARS)
    try:
        days = dt.date(year + _ERA_YEARS, month, day).toordinal() - _EPOCH + (eras - 1) * _ERA_DAYS
        dt.time(hour, minute, second)
        dt.time(zone_hours, zone_minutes)
    except ValueError:
        raise ValueError("there is no such date or time") from None
    zone = (zone_hours * 60 + zone_minutes) * (-1 if match[8] == "-" else 1)
    return Datetime(days * DAY_MS + ((hour * 60 + minute - zone) * 60 + second) * 1000 + millis)


def parse_duration(text: str) -> Duration:
    match = _DURATION.fullmatch(text)
    if not match or text in ("", "-"):
        raise ValueError("a duration looks like 1d2h3m4s5ms, with its units in that order")
    total = sum(int(count or 0) * size for count, size in zip(match.groups()[1:], _UNITS.values(), strict=True))
    total = -total if match[1] else total
    if not LONG_MIN <= total <= LONG_MAX:
        raise ValueError("a duration's milliseconds must fit in 64 bits")
    return Duration(total)


# By the name of the type in a schema, and by the name of its constructor in a policy.
PARSERS: dict[str, Callable[[str], Extension]] = {
    "decimal": parse_decimal,
    "ipaddr": parse_ip,
    "datetime": parse_datetime,
    "duration": parse_duration,
}
CONSTRUCTORS = {"ip" if name == "ipaddr" else name: parser for name, parser in PARSERS.items()}
