import functools

import pytest
import subjects
import tiny


@pytest.fixture(autouse=True)
def room_for_each_case():
    tiny.make_room_for_programs()


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """From a tiny model's name to its checkpoint."""
    return functools.cache(lambda name: subjects.write(tmp_path_factory.mktemp("pairs"), name))
