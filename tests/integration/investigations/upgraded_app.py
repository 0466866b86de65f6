"""The investigating agent, whose workers can make the histories of a release with no patches."""

import os
from dataclasses import replace

from temporalio import workflow

from tests.integration.investigations import app

if os.environ.get("TEST_UNPATCHED"):
    workflow.patched = lambda _: False

agent = replace(app.agent, name="upgraded")
