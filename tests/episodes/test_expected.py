from lightning_rl.config import Settings
from lightning_rl.episodes.expected import expected_text
from lightning_rl.records import Task


def test_the_expected_answer_is_its_field_else_the_reference_else_what_the_agent_was_not_given():
    task = Task("7", {"id": "7", "question": "Where?", "sql": "SELECT city", "rows": [["Bern"]]})
    usual = {"command": ["sh", "--ask={Question}"]}
    assert expected_text(task, Settings(**usual, expected_field="rows", reference="sql")) == '[["Bern"]]'
    assert expected_text(task, Settings(**usual, reference="sql")) == "SELECT city"
    assert expected_text(task, Settings(**usual)) == 'sql: SELECT city\nrows: [["Bern"]]'
