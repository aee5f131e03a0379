from tests.delivery.conftest import client, config_maps, factory  # noqa: F401
