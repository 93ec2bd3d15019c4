import hashlib
import subprocess

import pytest

from ingest.git_index import is_in_index


@pytest.mark.parametrize("hash_", ["sha1", "sha256"])
@pytest.mark.parametrize("version", [2, 3, 4])
def test_a_file_counts_while_the_index_has_its_content_under_its_own_path(tmp_path, version, hash_):
    names = [".env.a", f"{'long' * 50}/x", "sub/.env.b", "sub/.env.bb"]
    for name in (*names, "sub/.env.a", "later"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("same")
    script = f"git init -q --object-format={hash_}; git add {' '.join(names)}; git add -N later"
    if version == 2:
        script = script.rpartition(";")[0]
    subprocess.run(["sh", "-ec", f"{script}; git update-index --index-version {version}"], cwd=tmp_path, check=True)
    (tmp_path / "sub/.env.bb").write_text("changed")
    found = [is_in_index(f"{tmp_path}/{name}") for name in (".env.a", "sub/.env.b", "sub/.env.bb", "sub/.env.a")]
    assert found == [True, True, False, False]


@pytest.mark.parametrize("start", [b"", b"DIRC\0\0\0\4", b"DIRC\0\0\0\4\xff\xff\xff\xff", b"DIRC\0\0\0\2\0\0\0\1"])
def test_a_heap_of_guesses_is_no_index(tmp_path, start):
    (tmp_path / ".git").mkdir(), (tmp_path / ".env").write_text("PIN=1")
    (tmp_path / ".git/index").write_bytes(start + hashlib.sha1(b"blob 5\0PIN=1").digest() * 9 + b"\0\4.env\0")
    assert not is_in_index(f"{tmp_path}/.env")
