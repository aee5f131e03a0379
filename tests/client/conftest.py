from tests.support.login_fixtures import ca, kubeconfig, plugin, serve  # noqa: F401
from tests.support.twins import either_client  # noqa: F401
