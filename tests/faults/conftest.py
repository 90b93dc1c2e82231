import tempfile

import pytest


@pytest.fixture(scope="session")
def _s3_server():
    from tests.faults.s3 import Server

    server = Server()
    # Never undone: an upload that a failed test leaves behind must not look for another server.
    patch = pytest.MonkeyPatch()
    for name, value in server.environment.items():
        patch.setenv(name, value)
    return server


@pytest.fixture
def s3(_s3_server, tmp_path, monkeypatch):
    """The server, with `url` a fresh folder on it, and `spool` the folder of local copies."""
    _s3_server.url, _s3_server.spool = f"s3://bucket/{tmp_path.name}", tmp_path / "spool"
    _s3_server.spool.mkdir()
    _s3_server.uploads, _s3_server.uploaded_bytes = [], 0
    monkeypatch.setenv("TMPDIR", str(_s3_server.spool))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return _s3_server
