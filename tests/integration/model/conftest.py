import pytest

from stepwire_temporal.models.litellm import preload
from stepwire_temporal.testing.model import ScriptedModel


@pytest.fixture
def scripted(monkeypatch):
    """A scripted model that litellm reaches as both OpenAI and Anthropic."""
    preload()
    with ScriptedModel() as model:
        for name, value in (model.env | model.anthropic_env).items():
            monkeypatch.setenv(name, value)
        yield model
