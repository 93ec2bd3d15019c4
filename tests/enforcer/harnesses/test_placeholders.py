"""A harness may know its key again by its value, so a placeholder outlasts `serve`."""

import shutil

import pytest

from tests.helpers.hosts import HOST

pytestmark = pytest.mark.fresh

KEY = "sk-the-real-key-0123456789"


def test_a_placeholder_is_kept_across_starts_and_does_not_come_from_the_key(box, host):
    site = host()
    table = f'[egress.api]\ndestinations = ["{HOST}:{site.port}"]\nsecret.ref = "env://KEY"\n'

    def placeholder(key, rest=""):
        box.config(table + rest)
        box.env["KEY"] = key
        found = box.sh(f'curl -sSf -o /dev/null -H "Authorization: Bearer $KEY" {site.url} && echo $KEY').stdout
        assert site.seen[-1].headers["Authorization"] == f"Bearer {key}"
        box.close()
        return found

    first = placeholder(KEY)
    assert placeholder(f"{KEY}-rotated") == first
    shutil.rmtree(box.state)
    assert placeholder(KEY) != first
    assert placeholder(KEY, 'secret.phantom_prefix = "sk-"').startswith("sk-")
