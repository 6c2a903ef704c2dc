import pytest

from crosswind_cpu.team import Team


@pytest.fixture
def team():
    team = Team(2)
    yield team
    team.close()
