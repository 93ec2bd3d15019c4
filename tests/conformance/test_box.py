import pytest

from enforcer import Engine
from tests.helpers.support import CONFORMANCE, compiled, conformance_cases, program_of


@pytest.mark.parametrize("path", conformance_cases("box/policies/*.dw"))
def test_box_policies_load_with_the_built_in_schema(path, engine):
    decision = Engine(path, engine=engine).decide("fs:move", {"path": "/etc/passwd", "operation": "rename"})
    assert decision.reason.endswith("[default-deny]: No permit policy matched this request.")


@pytest.mark.parametrize("path", conformance_cases("box/policies/*.dw"))
def test_box_policies_load_with_boxs_own_schemas(path):
    schemas = ((CONFORMANCE / "box" / name).read_text() for name in ("actions.cedarschema", "events.dwschema"))
    assert compiled(path.read_text(), *schemas).errors == []


@pytest.mark.parametrize("path", conformance_cases("box/actions.cedarschema"))
def test_the_built_in_schema_only_adds_optional_fields_to_boxs(path):
    box, ours = program_of("", path.read_text()).schema, program_of("", None).schema
    assert box.entity_types == ours.entity_types
    for action, declared in box.actions.items():
        for part, record in declared.context.attributes.items():
            wider = ours.actions[action].context.attributes[part]
            assert record.attributes.items() <= wider.attributes.items()
            assert record.attributes.keys() - record.optional == wider.attributes.keys() - wider.optional
