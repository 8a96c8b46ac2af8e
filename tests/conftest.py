import pytest


@pytest.fixture(autouse=True)
def own_binary_cache(tmp_path_factory, monkeypatch):
    """No test sees the user's cache, or another test's."""
    folder = tmp_path_factory.mktemp("binaries")
    monkeypatch.setenv("WARPTUNE_CACHE_DIR", str(folder))
    return folder
