from tests.orchestrator.cases import search_without_ray
from tests.test_released import assert_as_released, released_program


def test_a_program_for_the_released_version_gives_its_numbers(tmp_path):
    with search_without_ray():
        found = released_program()["workflow_numbers"](tmp_path)
    assert_as_released(found, "workflow", tmp_path)
