"""Files as people save them, read from any offset."""

import gzip
import json
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from campaign.base.errors import BadInput
from campaign.train.ranks import Ranks
from campaign_recipes.data import examples
from campaign_recipes.data.encoding import Encoder
from campaign_recipes.data.files import DataFile, find_files
from campaign_recipes.data.packed import Corpus, Format, Lanes
from campaign_recipes.data.rows import Rows
from campaign_recipes.model.source import byte_tokenizer
from tests.recipes.stages import write_rows

pytestmark = pytest.mark.torch

KINDS = ("jsonl", "text", "npy", "bin")
TOKENIZER = byte_tokenizer()
# In UTF-16, U+0A0A and U+010D hold the bytes of line endings. U+2028 ends a line only for `str.splitlines`.
ROWS = [
    {"prompt": f"\u0a0a\u010d\u2028 {at} 😀", "completion": "é", "text": f"é{at}\u0a0a"} for at in range(30)
]
SPELLINGS = [
    (encoding, mark, ending)
    for encoding, mark in [
        ("utf-8", ""),
        ("utf-8", "\ufeff"),
        ("utf-16-le", "\ufeff"),
        ("utf-16-be", "\ufeff"),
    ]
    for ending in ("\n", "\r\n")
] + [("utf-16-le", "", "\r\n"), ("utf-32-le", "\ufeff", "\n"), ("utf-8", "", "\r")]


def rows_of(path):
    return Rows(find_files(path, None, ("jsonl",)), examples.with_answer, Ranks())


def corpus_of(path, lanes=2, **options):
    return Corpus(find_files(path, None, KINDS), Format(Encoder(TOKENIZER), len(TOKENIZER), **options), lanes)


def tokens_of(corpus):
    return [token for block in range(len(corpus)) for token in corpus[block].tolist()]


@pytest.mark.parametrize(("encoding", "mark", "ending"), SPELLINGS)
def test_every_spelling_gives_the_same_rows_and_line_numbers(tmp_path, encoding, mark, ending):
    lines = [line for row in ROWS for line in (json.dumps(row, ensure_ascii=False), " ")]
    path = tmp_path / "no-suffix"
    path.write_bytes((mark + ending.join(lines[:-1])).encode(encoding))
    rows = rows_of(path)
    assert [rows[at].row for at in range(len(rows))] == ROWS
    assert TOKENIZER.decode(tokens_of(corpus_of(path))) == "".join(row["text"] + "<|end|>" for row in ROWS)

    path.write_bytes((mark + ending.join([*lines, "{oops"])).encode(encoding))
    for read in (rows_of, lambda path: tokens_of(corpus_of(path))):
        with pytest.raises(BadInput, match=f"{path}:61: Expecting property name"):
            read(path)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(["a", "\n", "\r", "\u0a0d", "\u0d00", "😀", "b" * 1023]), min_size=1).map(
        "".join
    ),
    st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"]),
    st.lists(st.floats(0, 1), max_size=8),
)
def test_any_ranges_share_out_the_lines_exactly(text, encoding, cuts):
    content = text.encode(encoding)
    file = DataFile(Path("text"), len(content), "text", encoding, content=content)
    edges = [0, *sorted(int(cut * len(content)) for cut in cuts), len(content)]
    found = [line for at in range(len(edges) - 1) for line in file.lines(edges[at], edges[at + 1])]
    assert [line.decode(encoding) for _, line in found] == re.findall(
        r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text
    )
    assert all(content.startswith(line, offset) for offset, line in found)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"[1, 2]", "one JSON object, not a list"),
        (b'{"prompt": "caf\xe9", "completion": "x"}', "not UTF-8"),
        (rb'{"prompt": "\ud83d", "completion": "x"}', "surrogate"),
        (
            b'{"prompt": "a", "completion": null}',
            "needs a `completion`, and has `prompt`, a null `completion`",
        ),
        (b'{"prompt": 3, "completion": "x"}', "`prompt` must be"),
        (b'{"messages": [{"role": "user", "content": "hi"}]}', "role is `assistant`"),
        (b'{"messages": [{"who": "human", "value": "hi"}]}', "message 1 of `messages` needs a `role`"),
    ],
)
def test_a_bad_row_is_named(tmp_path, line, message):
    path = tmp_path / "rows.jsonl"
    path.write_bytes(json.dumps(ROWS[0]).encode() + b"\n\n" + line)
    with pytest.raises(BadInput, match=f"{path}:3: .*{message}"):
        rows_of(path)


def test_a_folder_gives_its_data_files_and_refuses_to_leave_some_out(tmp_path):
    for name in ("b/2.jsonl", "a.jsonl", "README.md", ".cache/x.jsonl", "dataset_info.json", "a.idx"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_rows(tmp_path / name, ROWS[:1])
    assert [file.path.name for file in find_files(tmp_path, None, KINDS)] == ["a.jsonl", "2.jsonl"]
    (tmp_path / "c.tar.gz").write_bytes(gzip.compress(b"{}"))
    with pytest.raises(BadInput, match=r"c\.tar\.gz is an archive"):
        find_files(tmp_path, None, KINDS)
    assert [file.path.name for file in find_files(tmp_path, "b/*", KINDS)] == ["2.jsonl"]


@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf", b"\n \n"])
def test_empty_data_is_refused(tmp_path, content):
    (tmp_path / "rows.jsonl").write_bytes(content)
    with pytest.raises(BadInput, match="no rows"):
        rows_of(tmp_path)
    with pytest.raises(BadInput, match="holds no"):
        Lanes(corpus_of(tmp_path), 1, range(1), 0, list).take(4)


def test_each_epoch_has_every_row_once_in_a_new_order(tmp_path):
    rows = rows_of(write_rows(tmp_path / "rows.jsonl", ROWS))
    first, second = ([rows.shuffled(start + at, seed=1) for at in range(30)] for start in (0, 30))
    assert sorted(first) == sorted(second) == list(range(30))
    assert first != second


def test_text_and_token_files(tmp_path):
    text = "A line.\n\n" * 40 + "x" * 500
    ids = [*TOKENIZER.encode(text), TOKENIZER.eos_token_id]
    (tmp_path / "a.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    np.save(tmp_path / "b.npy", np.array(ids, np.int32).reshape(3, -1))
    np.array(ids, np.uint16).tofile(tmp_path / "c.bin")
    assert tokens_of(corpus_of(tmp_path)) == ids * 3

    np.array(ids, np.uint32).tofile(tmp_path / "c.bin")
    assert tokens_of(corpus_of(tmp_path / "c.bin", token_dtype="uint32")) == ids
    with pytest.raises(BadInput, match="set token_dtype"):
        tokens_of(corpus_of(tmp_path / "c.bin"))
    np.array([1, 2, 999], np.uint16).tofile(tmp_path / "c.bin")
    with pytest.raises(BadInput, match="token 2 is 999, outside the vocabulary"):
        tokens_of(corpus_of(tmp_path / "c.bin"))


def test_bad_rows_are_skipped_only_on_request(tmp_path, capsys):
    path = write_rows(tmp_path / "rows.jsonl", [{"text": "a"}, {"body": "b"}, {"text": "c"}])
    assert TOKENIZER.decode(tokens_of(corpus_of(path, skip_bad_rows=True))) == "a<|end|>c<|end|>"
    assert f"{path}:2: it needs text in `text`" in capsys.readouterr().out


def test_lanes_cover_the_corpus_once_an_epoch_and_resume_on_other_ranks(tmp_path):
    np.arange(4096, dtype=np.uint16).tofile(tmp_path / "ids.bin")

    def lanes(mine):
        corpus = Corpus(find_files(tmp_path, None, KINDS), Format(Encoder(TOKENIZER), 4096), 4)
        return Lanes(corpus, 4, mine, 5, list)

    assert sorted(token for row in lanes(range(4)).take(1024) for token in row) == list(range(4096))

    whole, parts = lanes(range(4)), [lanes(range(3)), lanes(range(3, 4))]
    whole.take(333)
    for part in parts:
        part.load_state_dict(whole.state_dict())
    assert [row for part in parts for row in part.take(2000)] == whole.take(2000)
