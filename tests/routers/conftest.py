from tests.teams.conftest import team

__all__ = ["team"]
