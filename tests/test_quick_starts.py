"""A template that declines says nothing, and the tests are then only slower. So one test looks."""

import pytest

from lightning_rl.engines import launch


@pytest.mark.skipif(bool(launch.gpus()), reason="services on a GPU are never forks")
def test_a_runs_services_are_stand_ins(project, tiny_model):
    with project.serve("--learn", "--model", tiny_model(), "--engine", "embedded", "--set=preflight=false") as served:
        assert served.chat(max_tokens=1).status == 200
        services = project.processes("lightning_rl.system.service")
        assert len(services) == 3
        assert not [each.path for service in services for each in service.memory_maps() if "msgspec" in each.path]
