import tempfile

import pytest


@pytest.fixture(scope="module", autouse=True)
def _keep_panel_folders_together(tmp_path_factory):
    pytest.importorskip("gradio")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("panels")))
        yield
