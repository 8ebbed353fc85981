import pytest

pytest.importorskip("IPython")


@pytest.fixture(autouse=True, scope="module")
def _keep_out_of_home(tmp_path_factory):
    """Neither read a developer's IPython and Jupyter settings, nor write to them."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in "IPYTHONDIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR":
            (home / name).mkdir()
            patch.setenv(name, str(home / name))
        yield
