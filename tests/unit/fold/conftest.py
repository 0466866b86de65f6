import pytest

from tests.unit.fold.folds import PythonFold, TypeScriptFold


@pytest.fixture(scope="session")
def python():
    return PythonFold()


@pytest.fixture(scope="session")
def typescript():
    with TypeScriptFold() as fold:
        yield fold


@pytest.fixture(params=["python", "typescript"])
def language(request):
    return request.getfixturevalue(request.param)
