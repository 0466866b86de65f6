import pytest


@pytest.mark.parametrize(
    ("app", "has_controls"), [("tests.apps.agents:agent", True), ("tests.apps.own:app", False)]
)
async def test_a_client_reads_what_the_app_can_do(start_stack, app, has_controls):
    stack = await start_stack(app, in_process=True, workers=0)

    client = await stack.client()

    assert client.capabilities == {"steer": has_controls, "stop": has_controls}
