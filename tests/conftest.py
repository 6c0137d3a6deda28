import pytest

import flowrl


@pytest.fixture(scope="session")
def ray():
    """Keeps one embedded Ray up for all tests that ask for it. Tests of start-up itself use a subprocess."""
    with flowrl.RayExecutor() as executor:
        yield executor
