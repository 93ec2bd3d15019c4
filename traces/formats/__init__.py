"""The files that other programs write. A format is one module here, with a `FORMAT`.

Its reader gives `steps`, from the `records` of the file's JSON, and `transcript` makes events of those. A harness's
descriptor names the format of its transcripts. The other formats are listed here, and are tried after those.
"""

from importlib import import_module

from ingest.harnesses import HARNESSES
from traces.formats import box, openai, otel
from traces.formats.steps import Format

_OF_HARNESSES = [
    import_module(f"{__name__}.{harness.transcript.replace('-', '_')}").FORMAT
    for harness in HARNESSES.values()
    if harness.transcript
]

FORMATS: dict[str, Format] = {
    format_.name: format_ for format_ in (*_OF_HARNESSES, otel.FORMAT, box.FORMAT, openai.FORMAT)
}
