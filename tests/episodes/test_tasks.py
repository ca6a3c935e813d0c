import codecs
import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_rl import InputError
from lightning_rl.episodes.tasks import read_tasks

ROWS = [{"question": "Café, or “tea”?", "answer": "007"}, {"question": 'Say "hi"\ntwice', "answer": "1,234"}]
CSV = 'question,answer\n"Café, or “tea”?",007\n"Say ""hi""\ntwice","1,234"\n'
SEMICOLONS = 'question;answer\nCafé, or “tea”?;007\n"Say ""hi""\ntwice";1,234\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_tasks(folder / name, ["question"], ["answer"])


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize(
    ("name", "text"),
    {
        "csv": ("t.csv", CSV),
        "blank lines": ("t.csv", "\n" + CSV.replace("007\n", "007\n\n,\n") + "\n"),
        "semicolons": ("t.CSV", SEMICOLONS),
        "excel's hint": ("t.csv", "sep=;\n" + SEMICOLONS),
        "tabs": ("t.tsv", SEMICOLONS.replace(";", "\t")),
        "tabs in a csv": ("t.csv", SEMICOLONS.replace(";", "\t")),
        "title": ("t.csv", "Our tasks, December\n\n" + CSV),
        "names": ("t.csv", CSV.replace("question,answer", " Question , ANSWER")),
        "jsonl": ("t.jsonl", "\n" + JSONL.replace("}\n", "}\n\n").replace("question", "Question")),
        "array": ("t.jsonl", json.dumps(ROWS, indent=2)),
        "columns": ("t.json", json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]})),
        "pandas": ("t.json", json.dumps({name: {i: row[name] for i, row in enumerate(ROWS)} for name in ROWS[0]})),
        "wrapped": ("t.json", json.dumps({"data": ROWS})),
    }.values(),
)
def test_the_same_tasks_however_they_were_saved(tmp_path, name, text, encoding, line_end):
    tasks = read(tmp_path, name, text.replace("\n", line_end).encode(encoding))
    assert [(task.id, task.fields) for task in tasks] == [("0", ROWS[0]), ("1", ROWS[1])]


def test_a_long_whole_number_stays_exact(tmp_path):
    (task,) = read(tmp_path, "t.jsonl", '{"question": 1, "answer": 12345678901234567890123}')
    assert task.fields == {"question": 1, "answer": "12345678901234567890123"}


def test_parquet_and_hugging_face_folders(tmp_path):
    import datasets

    dataset = datasets.Dataset.from_list(ROWS)
    dataset.to_parquet(tmp_path / "t.parquet")
    dataset.to_parquet(tmp_path / "files/test.parquet")
    datasets.DatasetDict(train=dataset, test=dataset.select([1])).save_to_disk(tmp_path / "saved")
    for name, expected in {"t.parquet": ROWS, "saved": ROWS, "saved@test": ROWS[1:], "files@test": ROWS}.items():
        assert [task.fields for task in read_tasks(tmp_path / name)] == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "question,answer\nWhat, then,1\n", "line 2: there are 3 cells"),
        ("t.csv", 'question,answer\na,1\n"open,2\nb,3\n', "line 3: a quote is not closed"),
        ("t.csv", "question,Question,answer\na,b,c\n", "line 1: two fields"),
        ("t.csv", "question,answer\na,1\nb, \n", "line 3: the task has no 'answer'"),
        ("t.csv", "id,question,answer\n1,a,7\nTotal,,7\n", "line 3: the task has no 'question'"),
        ("t.csv", "id,question,answer\n7,a,1\n7,b,2\n", "line 3: the id '7' is also that of line 2"),
        ("t.csv", "question,answer\né,1\n".encode() + b"\xe9,2\n", "line 3: this is not valid text"),
        ("t.csv", "questoin,answer\na,1\n", "Did you mean 'questoin'"),
        ("t.jsonl", JSONL + '{"question": "cut\n' + JSONL, "line 3: this is not valid JSON"),
        ("t.jsonl", JSONL + "[" * 100_000, "line 3: the task is nested too deeply"),
        ("t.jsonl", JSONL + '"text"', "line 3: a task must be an object"),
        ("t.jsonl", codecs.BOM_UTF8, "has no tasks"),
        ("t.csv", "question,answer\nЖизнь,1\n".encode("cp1251"), "line 2: this is not valid text"),
        ("t.tsv", 'question\tanswer\n"Hi\t1\nb\t2\nsize 5"\t3\n', "line 3: this may be a task"),
        ("t.xlsx", b"PK", "Save the tasks as CSV"),
        ("t.parquet", b"not one", "not a readable Parquet file"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_what_is_ambiguous_or_broken_is_named(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "t.jsonl").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(InputError, match="1 GiB"):
        read_tasks(tmp_path / "t.jsonl")


PIECES = [
    *(bytes([byte]) for byte in b'{}[]",;:\t\r\n\0\\\xff\xfe\xe9'),
    b"\\ud800",
    b"1e999",
    b"9" * 5000,
    b"NaN",
    b'"id":',
]


@settings(max_examples=600)
@given(
    st.sampled_from(["t.csv", "t.tsv", "t.jsonl", "t.txt", "t.parquet"]),
    st.sampled_from([CSV, SEMICOLONS, JSONL, json.dumps(ROWS), ""]),
    st.lists(
        st.tuples(st.integers(0, 120), st.integers(0, 9), st.sampled_from(PIECES) | st.binary(max_size=3)), max_size=5
    ),
)
def test_a_damaged_file_gives_usable_tasks_or_a_message(tmp_path, name, text, edits):
    content = bytearray(text.encode())
    for place, removed, inserted in edits:
        content[place : place + removed] = inserted
    with contextlib.suppress(InputError):
        for task in read(tmp_path, name, bytes(content)):
            assert json.dumps(
                [task.id, task.fields["question"], task.fields], allow_nan=False, ensure_ascii=False
            ).encode()
