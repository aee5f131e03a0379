from tests.support.login_fixtures import ca, kubeconfig, plugin, serve, talk  # noqa: F401
from tests.support.twins import either_transport  # noqa: F401
