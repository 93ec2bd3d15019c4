import time

import cedarpy
import pytest
from msgspec import structs

from compiler import Sources
from compiler.diagnostics import Source
from compiler.providers import BUILT_IN
from enforcer.base.types import PolicyError
from enforcer.config import packs
from enforcer.server import policy_cache
from enforcer.server.policy_cache import PolicyCache
from ingest.log.state import POLICY_CACHE
from tests.helpers.workloads import WINDOWED

ALL = Sources(Source("p.dw", "permit (principal, action, resource);"))


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Gives the checked policy, and whether Cedar was asked about it."""
    monkeypatch.setattr(policy_cache, "_LOADED_SINCE", time.time_ns() + 10**12)
    validate, calls = cedarpy.validate_policies, []
    monkeypatch.setattr(cedarpy, "validate_policies", lambda *given: calls.append(given) or validate(*given))

    def start(sources):
        calls.clear()
        checked = (cache := PolicyCache(tmp_path)).check(sources)
        cache.save()
        return checked, bool(calls)

    return start


@pytest.fixture
def code(tmp_path, monkeypatch):
    """A file that counts as part of the compiler."""
    (path := tmp_path / "more_checks" / "__init__.py").parent.mkdir()
    path.touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(policy_cache, "_PACKAGES", (*policy_cache._PACKAGES, "more_checks"))
    return path


def test_a_cached_policy_is_the_same_policy(start):
    staged = 'forbid (principal, action == files::Action::"erase", resource);'
    sources = Sources(Source("p.dw", WINDOWED + staged), packs=Source("the packs", packs.joined(packs.names())))
    (first, _), (second, was_checked) = start(sources), start(sources)
    assert not was_checked
    assert second.compiled.program == first.compiled.program
    assert (second.warnings, second.watches) == (first.warnings, first.watches) and first.warnings and first.watches
    assert second.compiled.staging.undeclared("files::Action") == ["erase"]
    assert second.compiled.providers is first.compiled.providers is BUILT_IN


@pytest.mark.parametrize(
    "change",
    [
        {"policy": Source("p.dw", ALL.policy.text.replace("permit", "forbid"))},
        {"policy": Source("q.dw", ALL.policy.text)},
        {"packs": Source("the packs", packs.text_of("env"))},
        {"observe": True},
    ],
)
def test_other_sources_are_checked(start, change):
    start(ALL)
    assert start(structs.replace(ALL, **change))[1]


def test_a_policy_is_checked_again_for_another_home(start, monkeypatch):
    start(ALL)
    monkeypatch.setenv("HOME", "/home/another")
    assert start(ALL)[1]


def test_a_policy_is_checked_again_by_other_code(start, code):
    start(ALL)
    assert not start(ALL)[1]
    code.write_text("# Stricter.")
    assert start(ALL)[1]


def test_nothing_is_saved_if_the_code_has_changed_since_it_was_loaded(start, code, tmp_path, monkeypatch):
    monkeypatch.setattr(policy_cache, "_LOADED_SINCE", code.stat().st_ctime_ns)
    start(ALL)
    assert not (tmp_path / POLICY_CACHE).exists()


def test_a_policy_with_a_finding_is_refused_every_time(start):
    for _ in range(2):
        with pytest.raises(PolicyError):
            start(Sources(Source("p.dw", 'permit (principal, action, resource) when { 1 + "a" == 2 };')))
