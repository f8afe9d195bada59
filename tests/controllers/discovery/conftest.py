import pytest


@pytest.fixture(autouse=True)
def no_default_cluster(monkeypatch):
    """The only cluster that a test can reach is one that it names."""
    for name in ("KUBERNETES_SERVICE_HOST", "KUBECONFIG"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
