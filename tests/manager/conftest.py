from tests.controller.conftest import client, factory, maps  # noqa: F401
