import pytest

from searchengine.fetch.browser.options import get_install_instructions


@pytest.fixture(scope="session")
def browser():
    """Skip the test if rendering is not available."""
    if instructions := get_install_instructions():
        pytest.skip(instructions)
