"""The same rows and tokens, however they are stored."""

import bz2
import csv
import gzip
import io
import json
import lzma
import struct
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from campaign.base.errors import BadInput
from campaign.train.ranks import Ranks
from campaign_recipes.data import examples, tables
from campaign_recipes.data.convert import readable
from campaign_recipes.data.files import find_files
from campaign_recipes.data.formats import Storage
from campaign_recipes.data.rows import Rows
from tests.recipes.stages import Stage, write_rows
from tests.recipes.test_data import KINDS, corpus_of, tokens_of

pytestmark = pytest.mark.torch


def chat(number):
    call = {"name": f"tool{number % 2}", "arguments": {"degrees": 21} if number % 2 else {"side": "n"}}
    return [
        {"role": "user", "content": f'é, "{number}";\n\u2028😀'},
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]},
    ]


ROWS = [{"id": f"00{number}", "messages": chat(number)} for number in range(6)]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def sheet(rows, spell=json.dumps, **dialect):
    out = io.StringIO()
    cells = [[each if isinstance(each, str) else spell(each) for each in row.values()] for row in rows]
    csv.writer(out, **dialect).writerows([list(rows[0]), *cells])
    return out.getvalue()


def table(rows, write):
    out = io.BytesIO()
    write(pa.Table.from_pylist(rows), out)
    return out.getvalue()


def arrow_stream(data, out):
    with pa.ipc.new_stream(out, data.schema) as writer:
        writer.write_table(data)


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


FORMS = {
    "a.jsonl.gz": lambda rows: gzip.compress(jsonl(rows)),
    "a.json.zst": lambda rows: zstd(jsonl(rows[:2])) + zstd(jsonl(rows[2:])),
    "a.jsonl.bz2": lambda rows: bz2.compress(jsonl(rows)),
    "a.xz": lambda rows: lzma.compress(jsonl(rows)),
    "array.json": lambda rows: json.dumps(rows).encode(),
    "windows.json": lambda rows: json.dumps(rows, indent=1).replace("\n", "\r\n").encode("utf-16"),
    "array.json.gz": lambda rows: gzip.compress(json.dumps(rows).encode("utf-8-sig")),
    "jq.jsonl": lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows).encode(),
    "a.csv": lambda rows: sheet(rows).encode("utf-8-sig"),
    "excel.csv": lambda rows: ("sep=;\r\n" + sheet(rows, delimiter=";") + ";\r\n").encode(),
    "pandas.tsv.zst": lambda rows: zstd(sheet(rows, repr, delimiter="\t").encode("utf-16")),
    "a.parquet": lambda rows: table(rows, pa.parquet.write_table),
    "no-suffix": lambda rows: table(rows, pa.parquet.write_table),
    "a.feather": lambda rows: table(rows, pa.feather.write_feather),
    "a.arrow": lambda rows: table(rows, arrow_stream),
}


def read(path, interpret=dict):
    files = readable(find_files(path, None, ("jsonl",)), path.parent / ".cache", Ranks())
    rows = Rows(files, interpret, Ranks())
    return [rows[at] for at in range(len(rows))]


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_rows(tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name](ROWS))
    assert read(tmp_path / name) == ROWS


@pytest.mark.parametrize("name", FORMS)
def test_a_file_that_was_cut_off_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name](ROWS)[:-30])
    with pytest.raises(BadInput, match=name):
        read(tmp_path / name)
    assert not list(tmp_path.glob(".cache/*"))


@pytest.mark.parametrize(("name", "place"), [("a.parquet", ", row 3"), ("a.jsonl.gz", ":3")])
def test_a_bad_row_is_named_in_the_users_file(tmp_path, name, place):
    (tmp_path / name).write_bytes(FORMS[name]([*ROWS[:2], ROWS[2] | {"messages": chat(0)[:1]}]))
    with pytest.raises(BadInput, match=f"{tmp_path / name}{place}: it needs a message"):
        read(tmp_path / name, examples.with_answer)


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.csv", b"question,answer\nHi, you,Yes\n", "a.csv:2: it has 3 cells"),
        ("a.csv", b"answer,answer\na,b\n", "two columns are named"),
        ("a.csv", b"question,answer\ncaf\xe9,b\n", "not UTF-8"),
        ("a.csv", b"question,answer\n", "no rows"),
        ("a.json", b'[{"a": 1},\n{"a": 2}\n', "a.json:3: the array is not closed"),
        ("a.json", b'[{"a": 1},\n"b"]', "a.json:2: each row must be one JSON object"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.xlsx", b"PK\x03\x04", "save the sheet as CSV"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, name, content, reason):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BadInput, match=reason):
        read(tmp_path / name)


def test_a_csv_typed_with_spaces(tmp_path):
    (tmp_path / "a.csv").write_text('question, answer\nWhich?, "this, here"\n')
    assert read(tmp_path / "a.csv") == [{"question": "Which?", "answer": "this, here"}]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text('a"\\]}\n😀'),
    st.lists,
    max_leaves=4,
)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.dictionaries(st.text(), VALUES, max_size=3), max_size=4), st.integers(1, 40))
def test_an_array_is_read_whatever_the_chunks(rows, chunk):
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(tables, "_CHUNK", chunk):
        Path(folder, "a").write_text(json.dumps(rows, indent=chunk % 2 or None))
        assert list(tables.read_table(Path(folder, "a"), Storage(table="json"))) == rows


def test_a_copy_is_private_and_made_again_only_for_a_changed_file(tmp_path, capsys):
    path = tmp_path / "a.json"
    path.write_text(json.dumps(ROWS))
    path.chmod(0o600)
    assert read(path) == read(path) == ROWS
    assert capsys.readouterr().out.count("converting") == 1
    assert [copy.stat().st_mode & 0o777 for copy in tmp_path.glob(".cache/*")] == [0o600]
    path.write_text(json.dumps(ROWS[:1]))
    assert read(path) == ROWS[:1]


def found(root, names, split="train", said=None):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("a\n1\n")
    files = find_files(root, None, KINDS, split, ([] if said is None else said).append)
    return [str(file.path.relative_to(root)) for file in files]


def test_training_does_not_read_the_test_split(tmp_path):
    names = ["data/test-0.csv", "data/train-0.csv", "data/train-1.csv"]
    assert found(tmp_path, names) == names[1:]
    assert found(tmp_path, names, "test") == found(tmp_path, names, "validation") == names[:1]
    with pytest.raises(BadInput, match="other and test and train files"):
        found(tmp_path, ["extra.csv"])


@pytest.mark.parametrize("name", ["data/{}-00000-of-00001-9f2c.csv", "{}/data-00000-of-00001.csv"])
def test_two_splits_for_training_are_not_mixed(tmp_path, name):
    names = [name.format(split) for split in ("train_sft", "test_sft", "train_gen")]
    assert found(tmp_path, names[:2]) == names[:1]
    with pytest.raises(BadInput, match="the splits train_gen and train_sft"):
        found(tmp_path, names)


def test_a_folder_of_jsonl_is_read_whole_with_a_warning(tmp_path):
    names, said = ["test.jsonl", "train.jsonl"], []
    assert found(tmp_path, names, said=said) == names
    assert "all are read" in said[0]
    assert found(tmp_path / "datasets--org--name", names) == names[1:]


def test_subsets_are_not_mixed(tmp_path):
    card = "---\nconfigs:\n- {config_name: a, data_files: [{path: a/*}]}\n- {config_name: b}\n---\n"
    (tmp_path / "README.md").write_text(card)
    with pytest.raises(BadInput, match="the subsets a, b"):
        found(tmp_path, ["a/train.csv", "b/train.csv"])
    (tmp_path / "README.md").write_text(card.replace("name: a", "name: a, default: true"))
    assert found(tmp_path, []) == ["a/train.csv"]


def test_a_card_says_which_split_a_file_is(tmp_path):
    splits = "[{split: train, path: 'part**/*'}, {split: test, path: [held.csv]}]"
    card = f"---\nconfigs:\n- {{config_name: default, data_dir: null, data_files: {splits}}}\n---\n"
    (tmp_path / "README.md").write_text(card)
    assert found(tmp_path, ["part1/a.csv", "held.csv"]) == ["part1/a.csv"]
    assert found(tmp_path, [], "validation") == ["held.csv"]


def test_a_folder_that_datasets_saved(tmp_path):
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_list(ROWS, on_mixed_types="use_json")
    datasets.DatasetDict(train=data, test=data.select([0])).save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"more": 1})
    assert list(tmp_path.glob("saved/train/cache-*.arrow"))
    assert read(tmp_path / "saved") == ROWS


IDS = [1 + number % 200 for number in range(700)]


def write_megatron(path, code, dtype):
    np.array(IDS, dtype).tofile(path)
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, 2, 3)
    body = struct.pack("<2i2q3q", 100, 600, 0, 100 * np.dtype(dtype).itemsize, 0, 1, 2)
    path.with_suffix(".idx").write_bytes(header + body)


def write_llmc(path, magic, dtype):
    header = np.array([*magic, len(IDS), *[0] * 253], "<i4")
    path.write_bytes(header.tobytes() + np.array(IDS, dtype).tobytes())


@pytest.mark.parametrize(
    ("write", "code", "dtype"),
    [
        (write_megatron, 8, "<u2"),
        (write_megatron, 4, "<i4"),
        (write_llmc, (20240520, 1), "<u2"),
        (write_llmc, (20240801, 7), "<u4"),
    ],
)
def test_a_header_gives_the_type_and_count_of_tokens(tmp_path, write, code, dtype):
    write(path := tmp_path / "shard.bin", code, dtype)
    assert tokens_of(corpus_of(tmp_path)) == tokens_of(corpus_of(max(tmp_path.iterdir()))) == IDS
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(BadInput, match="says 700; is it complete"):
        tokens_of(corpus_of(path))


def test_olmos_raw_tokens(tmp_path):
    np.array(IDS, np.uint16).tofile(tmp_path / "part-0.npy")
    (tmp_path / "part-0.csv.gz").write_bytes(gzip.compress(b"0,700,id,source,1\n"))
    assert tokens_of(corpus_of(tmp_path)) == IDS
    np.ones(700, bool).tofile(tmp_path / "labels_mask_part_0.npy")
    with pytest.raises(BadInput, match="is a loss mask"):
        tokens_of(corpus_of(tmp_path))


def test_ranks_share_the_conversion_and_get_the_losses_of_jsonl(tmp_path):
    (tmp_path / "mixed").mkdir()
    for at, name in enumerate(["a.csv", "a.parquet", "array.json.gz"]):
        rows = [{"id": row["id"], "chat": row["messages"]} for row in ROWS[2 * at : 2 * at + 2]]
        (tmp_path / "mixed" / name).write_bytes(FORMS[name](rows))
    options = {"steps": 2, "batch_size": 3, "log_every": 1}
    plain = Stage(tmp_path / "a", "sft", data=write_rows(tmp_path / "a.jsonl", ROWS), **options).run()
    mixed = Stage(tmp_path / "b", "sft", data=tmp_path / "mixed", columns={"messages": "chat"}, **options)
    assert len(plain.series()) == 2
    assert mixed.run(2).series() == pytest.approx(plain.series(), rel=1e-4)
