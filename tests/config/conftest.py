import pytest

from tests.support.login_fixtures import ca, kubeconfig, kubectl_reaches, plugin, serve_api  # noqa: F401
from tests.support.twins import either_client  # noqa: F401


@pytest.fixture
def serve(serve_api):  # noqa: F811
    return serve_api
