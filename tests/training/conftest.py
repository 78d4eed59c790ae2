import pytest

from tests.training.drills import Drill


@pytest.fixture
def drill(tmp_path):
    drill = Drill(tmp_path / "my rüns")
    yield drill
    drill.clean_up()
