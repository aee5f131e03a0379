from tests.support.login_fixtures import ca, kubeconfig, login_clock, plugin, serve, talk  # noqa: F401
