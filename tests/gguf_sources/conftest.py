import functools

import pytest


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    """A family's checkpoint, and the same model as a file that is yet to be written."""
    from support.gguf_files import convert, save_checkpoint  # a machine with a GPU reads this file, and may lack gguf

    @functools.cache
    def make(family):
        folder = save_checkpoint(tmp_path_factory.mktemp(family), family)
        return folder, convert(folder, family)

    return make


@pytest.fixture
def llama(converted):
    return converted("llama")[1]
