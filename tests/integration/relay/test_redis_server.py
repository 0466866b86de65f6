"""Which Valkey servers a relay will use."""

import pytest
import redis

from stepwire.errors import ConfigurationError
from stepwire.relay.stores import open_store
from tests.integration.relay.support import free_port
from tests.servers import Valkey


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Valkey(tmp_path_factory.mktemp("valkey"), free_port()) as valkey:
        yield valkey


def configured(server, settings, hidden=()):
    """A store's URL, for a user to whom the server refuses some commands, as managed ones do."""
    safe = {"appendonly": "yes", "appendfsync": "always", "maxmemory-policy": "noeviction"}
    with redis.Redis.from_url(url := server.new_url()) as admin:
        for name, value in (safe | settings).items():
            admin.config_set(name, value)
        rights = ["reset", "on", ">password", "~*", "&*", "+@all", *(f"-{each}" for each in hidden)]
        admin.execute_command("ACL", "SETUSER", "relay", *rights)
    return url.replace("//", "//relay:password@")


@pytest.mark.parametrize("hidden", [[], ["config"], ["info"]], ids=str)
@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"appendonly": "no"}, "appendonly yes"),
        ({"maxmemory-policy": "allkeys-lru"}, "allkeys-lru .* `maxmemory-policy noeviction`"),
        ({"appendonly": "no", "maxmemory-policy": "allkeys-random"}, "appendonly yes.*noeviction"),
    ],
)
async def test_one_that_says_it_loses_data_is_refused(server, settings, remedy, hidden):
    with pytest.raises(ConfigurationError, match=remedy):
        await open_store(configured(server, settings, hidden))


@pytest.mark.parametrize(
    ("settings", "hidden", "warning"),
    [
        ({}, [], None),
        ({}, ["config"], None),
        ({"appendonly": "no"}, ["config", "info"], None),
        ({"maxmemory-policy": "volatile-lru"}, [], None),
        ({"appendfsync": "everysec"}, [], "appendfsync always"),
    ],
)
async def test_any_other_is_used(server, settings, hidden, warning, caplog):
    store = await open_store(configured(server, settings, hidden))
    await store.ping()
    await store.close()
    assert warning in caplog.text if warning else not caplog.text


async def test_the_operator_can_vouch_for_its_durability_but_not_for_eviction(server, caplog):
    url = configured(server, {"appendonly": "no", "appendfsync": "everysec"})
    with pytest.raises(ConfigurationError, match=r"add `\?durable=true`"):
        await open_store(f"{url}?durable=false")
    with pytest.raises(ConfigurationError, match="durable is true or false"):
        await open_store(f"{url}?durable=yes")

    await (await open_store(f"{url}?client_name=relay&durable=true")).close()

    assert not caplog.text
    url = configured(server, {"maxmemory-policy": "allkeys-lru"})
    with pytest.raises(ConfigurationError, match="noeviction"):
        await open_store(f"{url}?durable=true")


async def test_one_that_will_not_rewrite_its_files_gets_one_warning(server, caplog):
    store = await open_store(configured(server, {}, ["bgrewriteaof"]))
    await store.erase("chat")
    for _ in range(2):
        await store.scrub()
    await store.close()
    assert caplog.text.count("Deleted text stays") == 1
