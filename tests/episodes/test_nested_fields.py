import pyarrow
import pyarrow.parquet
import pytest

from lightning_rl import InputError
from lightning_rl.config import Settings
from lightning_rl.episodes.command import Command
from lightning_rl.episodes.tasks import outer_names, read_tasks
from support.scripts import in_turn

ROW = {
    "prompt": [{"role": "user", "content": "Hi"}],
    "extra_info": {"Question": "6 x 7?"},
    "reward_model": {"gt": "42"},
}


@pytest.fixture
def file(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([ROW]), tmp_path / "t.parquet")
    return tmp_path / "t.parquet"


def test_a_dotted_name_reaches_inside_a_field(file):
    command = Command(Settings(command=["echo", "{extra_info.question}", "Q: {prompt.0.content}", "f'{sys.argv}'"]))
    [task] = read_tasks(file, command.fields, ["reward_model.gt"])
    assert command.filled(task.fields)[1:] == ["6 x 7?", "Q: Hi", "f'{sys.argv}'"]
    assert task.fields["reward_model.gt"] == "42"
    assert outer_names("reward_model.gt", None) == {"reward_model", "reward_model.gt"}


@pytest.mark.parametrize("lead", ["", "Q: "])
@pytest.mark.parametrize("name", ["{extra_info.questoin}", "{extra_inof.question}"])
def test_a_misspelt_name_is_refused_with_the_right_one(file, lead, name):
    command = Command(Settings(command=["echo", lead + name]))
    with pytest.raises(InputError, match=r"Did you mean .?extra_info\.question"):
        command.check(read_tasks(file, command.fields))


def test_a_cell_of_json_is_reached_too_and_a_column_with_a_dot_wins(tmp_path):
    (tmp_path / "t.csv").write_text('a,a.c\n"{""b"": 1, ""c"": 2}",3\n')
    [task] = read_tasks(tmp_path / "t.csv", ["a.b"])
    assert (task.fields["a.b"], task.fields["a.c"]) == (1, "3")


def test_an_answer_is_scored_against_a_nested_field(project, engine, file):
    engine.script = in_turn("42")
    flags = ["--engine", engine.url, "--tasks", file, "--reward", "exact", "--expected-field", "reward_model.gt"]
    agent = [each.replace("{question}", "{extra_info.question}") for each in map(str, project.agent())]
    assert project.run("eval", "--json", *flags, *agent).json["reward"] == 1
