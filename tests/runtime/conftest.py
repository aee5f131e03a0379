from tests.cache.conftest import client, config_maps, factory  # noqa: F401
