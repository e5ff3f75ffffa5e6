import json

import pytest

from octavo import OctavoError
from octavo.interop.calibration.samples import read_samples

TEXTS = ["Hello, world", 'She said "no"; twice', "Café"]
CSV = 'id,text\n1,"Hello, world"\n2,"She said ""no""; twice"\n3,Café\n'
TSV = 'id\ttext\n1\tHello, world\n2\tShe said "no"; twice\n3\tCafé\n'
JSONL = '{"text": "Hello, world"}\n{"text": "She said \\"no\\"; twice"}\n{"text": "Caf\\u00e9"}\n'


@pytest.fixture
def read(tmp_path):
    def read(name, content, *columns, limit=None):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_samples(path, columns, limit).rows

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\n".join(TEXTS)),
        ("a.txt", "\ufeff" + " \r\n\r\n".join(TEXTS) + "\r\n"),
        ("a", "\r".join(TEXTS)),
        ("a.csv", CSV),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n,\r\n")),
        ("a.csv", "Reviews, 2024\n\nText,\n" + CSV),
        ("a.csv", CSV.replace("id,text", "ID, Text ")),
        ("a.csv", CSV + "id,text\n4,\n"),
        ("a.csv", 'sep=;\nid;sentence\n1;Hello, world\n2;"She said ""no""; twice"\n3;Café'),
        ("a.csv", 'text\nHello, world\n"She said ""no""; twice"\nCafé'),
        ("a.csv", TSV),
        ("a.tsv", TSV),
        ("a.tsv", CSV.replace(",", "\t").replace("Hello\t", "Hello,")),
        ("a.txt", TSV),
        ("a.dat", "Reviews\nExported today\nBy me\nPage 1\n\n" + TSV.upper()[:8] + TSV[8:]),
        ("a.txt", CSV),
        ("a.txt", "\n".join(["Text", *TEXTS])),
        ("a.txt", JSONL),
        ("a.txt", json.dumps(TEXTS, indent=2)),
        ("a.json", json.dumps({"id": [1, 2, 3], "text": TEXTS}, indent=2)),
        ("a.json", json.dumps({"text": dict(enumerate(TEXTS))})),
        ("a.json", json.dumps({n: {"text": x} for n, x in enumerate(TEXTS)}, indent=2)),
        ("a.json", json.dumps({"sentences": TEXTS}, indent=2)),
        ("a.json", json.dumps({"version": 1, "data": [{"text": x} for x in TEXTS]}, indent=2)),
        ("a.jsonl", "\n".join(json.dumps({"text": x}, indent=2) for x in TEXTS)),
        ("a.jsonl", JSONL),
        ("a.ndjson", "\ufeff\n" + JSONL.replace("text", "Text") + '{"text": null}\n'),
        ("a.json", JSONL),
        ("a.json", '[\n"Hello, world",\n"She said \\"no\\"; twice", {"text": "Café"}]'),
    ],
)
def test_every_form_gives_the_same_texts(read, name, content):
    assert read(name, content) == [(text,) for text in TEXTS]


def test_columns_are_chosen_by_name_or_by_number(read):
    assert read("a.csv", "Q,Best answer\nwhy,because\n", "best_answer", "q") == [("because", "why")]
    assert read("a.jsonl", '{"q": "why", "a": "because"}', "q", "a") == [("why", "because")]
    assert read("a.csv", "Reviews, 2024\n" + CSV, "text") == [(text,) for text in TEXTS]
    assert read("a.txt", "q\ta\nwhy\tbecause\n", "a") == [("because",)]
    assert read("a.csv", "1;one, two\n2;three\n", "2") == [("one, two",), ("three",)]
    assert read("a.csv", "one\ntwo, three\nfour\n", "1") == [("one",), ("two, three",), ("four",)]


@pytest.mark.parametrize(
    "lines",
    [
        ["Well, yes", "No, thanks", "One; two", "Three; four, five"],
        ["It cost 1,000", "It cost 2,500", "It cost 3,000"],
        ["Pictures, text, and sound", "A second line", "A third"],
        ["\tindented", "\tas well", "a stray\ttab", '"An open quote', "[Music] plays"],
        ['["Hello", she said]  and left', "{curly}"],
    ],
)
def test_prose_is_not_taken_for_a_table_or_for_json(read, lines):
    assert read("a.txt", "\n".join(lines)) == [(line.strip(),) for line in lines]


def test_an_indented_object_is_one_record_or_its_columns(read):
    assert read("a.json", json.dumps({"id": 1, "text": "one"}, indent=2)) == [("one",)]
    assert read("a.json", '{"q": ["why"], "a": ["because"]}', "q", "a") == [("why", "because")]


def test_a_quote_in_a_tsv_file_swallows_no_rows(read):
    assert read("a.tsv", 'text\tid\n"a\t1\nb"\t2\n') == [('"a',), ('b"',)]
    assert read("a.tsv", 'text\tid\n"a" b\t1\nc\t2\n') == [('"a" b',), ("c",)]
    assert read("a.tsv", 'text\tid\n"a\nb"\t1\n') == [("a\nb",)]


def test_a_cell_may_be_very_long(read):
    assert read("a.csv", "id,text\n1," + "a" * 200_000) == [("a" * 200_000,)]


def test_samples_are_spread_over_the_file(read):
    assert read("a.txt", "\n".join("abcdefghi"), limit=3) == [("a",), ("d",), ("g",)]


@pytest.mark.parametrize(
    ("name", "content", "columns", "message"),
    [
        ("a.txt", " \n\n", (), "holds no text"),
        ("a.txt", "id\ttext\n", (), "holds no text"),
        ("a.csv", "", (), "holds no text"),
        ("a.csv", "id,text\n", (), "holds no text"),
        ("a.txt", "Café".encode("cp1252"), (), "not UTF-8"),
        ("a.txt", "Hello".encode("utf-16-le"), (), "NUL bytes"),
        ("a.csv", "id,review\n1,good\n", (), "It has 'id', 'review'. Choose one with --column"),
        ("a.csv", "body,kind\nhi,text\nho,text\nha,photo\n", (), "It has 'body', 'kind'"),
        ("a.csv", CSV, ("body",), "no column named 'body'"),
        ("a.csv", CSV, ("3",), r"\(1 to 2\)"),
        ("a.csv", CSV, ("a", "b", "c"), "once or twice"),
        ("a.csv", "id,text\n1,Hello, world\n", (), "line 2, does not have the table's 2 columns"),
        ("a.csv", "text,id\ngood,1\nExported today\n", (), "line 3"),
        ("a.csv", 'id,text\n1,fine\n2,"open\n3,lost\n', (), "quote after line 2"),
        ("a.txt", "good film\t1\nbad, bad\t0\n", (), r"NUMBER \(1 to 2\).* by tabs"),
        ("a.txt", "review;stars\ngood, very;5\nbad;1\n", (), "It has 'review', 'stars'"),
        ("a.json", '{\n"body": "x",\n"tags": ["a"]\n}', (), "It has 'body', 'tags'"),
        ("a.json", '{\n"text": [\n"x",\n]\n}', (), "line [34], is not valid JSON"),
        ("a.json", '{"q": ["x"], "a": []}', ("q", "a"), "q has 1 and a has 0"),
        ("a.jsonl", '{"text": "x"\n' + JSONL, (), "line 1, is not valid JSON"),
        ("a.jsonl", JSONL + "{oops}\n", (), "line 4, is not valid JSON"),
        ("a.jsonl", JSONL + '{"body": "x"}\n', (), "line 4, has no column named 'text'"),
        ("a.jsonl", '{"text": ["x"]}\n', (), "where a text should be"),
        pytest.param("a.json", "[" * 100_000, (), "nested too deeply", id="deep"),
        ("a.png", "", (), "single image"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(read, name, content, columns, message):
    with pytest.raises(OctavoError, match=message):
        read(name, content, *columns)
