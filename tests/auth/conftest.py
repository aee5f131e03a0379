from tests.support.login_fixtures import ca, kubeconfig, kubectl_reaches, plugin, serve, talk  # noqa: F401
from tests.support.twins import either_transport  # noqa: F401
