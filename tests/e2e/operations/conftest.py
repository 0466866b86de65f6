import shutil
import uuid
from pathlib import Path

import pytest


@pytest.fixture
def image(request):
    """Makes a folder whose path, like `/app` in a container, says nothing of what is in it."""

    def make():
        (folder := Path("/tmp", str(uuid.uuid4()), "app")).mkdir(parents=True)
        request.addfinalizer(lambda: shutil.rmtree(folder.parent))
        return folder

    return make
