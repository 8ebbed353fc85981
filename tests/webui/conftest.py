import tempfile

import pytest

from workbench.models.family import Family


@pytest.fixture(scope="module", autouse=True)
def _keep_panel_folders_together(tmp_path_factory):
    pytest.importorskip("gradio")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("panels")))
        yield


@pytest.fixture
def endless(monkeypatch):
    """No model has a stop token, so an answer runs on until it is stopped."""
    monkeypatch.setattr(Family, "stop_token_ids", property(lambda _: frozenset()))
