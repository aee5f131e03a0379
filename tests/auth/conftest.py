from tests.support.login_fixtures import ca, kubeconfig, plugin, serve, talk  # noqa: F401
