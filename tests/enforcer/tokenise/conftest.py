import pytest

from enforcer.config.shape import read_egress
from enforcer.http.targets import Origin
from enforcer.tokenise.guards import Protection
from enforcer.tokenise.scopes import Scopes

TABLE = """
[protect.p]
from = ["source.example"]
detect = ["email", "phone", "card", "iban", "ssn", "api_key"]
fields = { PATIENT = ["$.appointments[*].name", "$.name"], AGE = "$.age", HOME_PHONE = "$.home" }
patterns = { MRN = 'MRN-\\d{7}' }
resolve = { PHONE = ["sink.example"], PATIENT = ["sink.example"], AGE = ["sink.example"] }
"""


@pytest.fixture
def guards(tmp_path):
    """Makes the guards of a source and of a destination, on a new token table."""
    made = []

    def make(table=TABLE):
        made.append(state := tmp_path / f"state{len(made)}")
        state.mkdir()
        (state / "box.toml").write_text(table)
        protection = Protection(tables := read_egress(str(state / "box.toml")).protect, state)
        scopes = (Scopes(tables).at(None, Origin(f"{name}.example", 443), "/") for name in ("source", "sink"))
        return [scope and protection.guard(scope) for scope in scopes]

    return make
