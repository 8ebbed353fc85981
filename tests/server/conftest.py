import pytest

import workbench as wb


@pytest.fixture(scope="module")
def server(shapes):
    with wb.serve(shapes) as running:
        yield running
