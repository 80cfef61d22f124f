import pytest


@pytest.fixture
def quiet_cli(monkeypatch):
    """For `cli.main` in this process: it leaves logging alone, and sees no key."""
    monkeypatch.setattr("samebits.deploy.cli.commands._log_to_stderr", lambda: None)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
