"""CSV files as people save them give the same records, or a message that names the option to set."""

import csv
import gzip
import io

import pyarrow as pa
import pytest

from shoal import ShoalError
from shoal.data.formats import scan
from tests.support.reading import bad_records, opened, read, records, saved

ROWS = [
    {"id": "007", "city": "Zürich", "price": 1.5, "count": 3, "note": 'a "b", c;\nd', "ok": True},
    {"id": "010", "city": "Köln", "price": None, "count": -20, "note": None, "ok": False},
    {"id": "123", "city": "São Paulo", "price": 1234.25, "count": None, "note": "€", "ok": None},
    {"id": "124", "city": None, "price": -2.0, "count": 0, "note": "x", "ok": True},
]


def table(delimiter=",", end="\n", missing="", cell=lambda value: value, pad=0, **options):
    writer = csv.writer(out := io.StringIO(), delimiter=delimiter, lineterminator=end, **options)
    for row in (ROWS[0], *map(dict.values, ROWS)):
        writer.writerow([missing if value is None else cell(value) for value in row] + [""] * pad)
    return out.getvalue()


def floats(form):
    return lambda value: form(value) if isinstance(value, float) else value


def european(value):
    return f"{value:,}".translate(str.maketrans(".,", ",."))


SAVED = {
    "clean": table(),
    **{name: table(d) for name, d in {"semicolon": ";", "tab": "\t", "bar": "|"}.items()},
    "crlf": table(end="\r\n"),
    "cr": table(end="\r", quoting=csv.QUOTE_ALL),
    "no last newline": table()[:-1],
    **{e: table().encode(e) for e in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")},
    "gzip": gzip.compress(table().encode("utf-16")),
    "zstd": pa.compress(table().encode(), "zstd", asbytes=True),
    "empty rows": "\n \n" + table().replace("\n010", "\n\n,,,,,\n \n010") + ",,,,,\n\n",
    "title": "Sales report\n\n" + table(),
    "title with a comma": "Sales, May 2024\n# exported by hand\n" + table(";"),
    "padded title": "Sales report,,,,,\n,,,,,\n" + table(),
    "excel's hint": "sep=;\n" + table(";"),
    "spaces": table(cell=lambda value: f" {value}\u00a0 "),
    "spaces around quotes": table().replace(',"a', ' , "a').replace('d",', 'd" , '),
    "decimal commas": table(";", cell=floats(lambda value: str(value).replace(".", ","))),
    "quoted decimal commas": table(cell=floats(european)),
    "thousands": table(cell=floats("{:+,}".format)),
    "exponents": table(cell=floats("{:E}".format)),
    **{
        f"missing {m}": table(missing=m)
        for m in ("NA", "N/A", "null", "NULL", "NaN", "#N/A", "\\N")
    },
    "trailing columns": table(pad=2),
    "trailing columns below the header": table(pad=1).replace("ok,", "ok"),
    "trailing columns in the header": table().replace("ok", "ok,,"),
    "joined": table().replace("\n123", "\n\ufeff" + table().partition("\n")[0] + "\n123"),
}


@pytest.mark.parametrize("block", [7, 1 << 20])
@pytest.mark.parametrize("how", SAVED)
def test_a_file_saved_in_any_way(how, block, monkeypatch):
    monkeypatch.setattr(scan, "READ_BYTES", block)
    assert repr(read("t.csv", SAVED[how])) == repr(ROWS)


def test_a_column_has_one_type_however_late_that_shows():
    rows = "".join(f"{n},{n},{n},{n},\n" for n in range(100_000))
    saved("1.csv", f"a,b,c,d,e\n{rows}0.5,1,1,1,\n")
    saved("2.csv", f"E,D,C,B,A\n7,{2**64},01,x,1\n")
    saved("3.csv", "")
    saved("0.csv", "a,b,c,d,e\n-,y,y,y,?\n")
    saved("4.csv", "a,b,c,d,e\n")
    found = records("*.csv")
    assert found[2] == {"a": 1.0, "b": "1", "c": "1", "d": "1", "e": None}
    assert found[-1] == {"a": 1.0, "b": "x", "c": "01", "d": str(2**64), "e": 7}
    assert type(found[2]["a"]) is float


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("1,x\n2,y\n", {}, [{"f0": 1, "f1": "x"}, {"f0": 2, "f1": "y"}]),
        ("1,5;2,5\n3,5;4\n", {}, [{"f0": 1.5, "f1": 2.5}, {"f0": 3.5, "f1": 4.0}]),
        ("a,b\nx,y\n", {}, [{"a": "x", "b": "y"}]),
        ("a,b\nx,y\n", {"header": False}, [{"f0": "a", "f1": "b"}, {"f0": "x", "f1": "y"}]),
        (",a\n0,x\n1,y\n", {}, [{"f0": 0, "a": "x"}, {"f0": 1, "a": "y"}]),
        ("a\n1\n\n-\n", {}, [{"a": 1}, {"a": None}]),
        ("1,2\n", {"column_names": ["a", "b"], "columns": ["B"]}, [{"B": 2}]),
        ("x,y\n1,2\n", {"column_names": ["a", "b"]}, [{"a": 1, "b": 2}]),
        ("B,A\n1,2\n", {"column_names": ["a", "b"]}, [{"b": 1, "a": 2}]),
        (
            "a,b\nNA,007\n,1\n",
            {"column_types": {"a": str, "b": pa.int8()}},
            [{"a": "NA", "b": 7}, {"a": "", "b": 1}],
        ),
        ("a;b\n1,234;1\n", {}, [{"a": 1.234, "b": 1}]),
        ("a;b\n1,234;1\n1.234;2\n", {}, [{"a": 1.234, "b": 1}, {"a": 1234.0, "b": 2}]),
        ('a,b\n"1,234",1\n1.234,2\n', {}, [{"a": 1234.0, "b": 1}, {"a": 1.234, "b": 2}]),
        ("a;b\n1,234;0.5\n1.234;2\n", {}, [{"a": 1234.0, "b": 0.5}, {"a": 1.234, "b": 2.0}]),
        ("a;b\n1.234;0,5\n", {}, [{"a": 1234, "b": 0.5}]),
        ("a;b\n1.234;1\n", {"decimal": "."}, [{"a": 1.234, "b": 1}]),
        ('a,b\n"1,234",1\n', {"decimal": "."}, [{"a": 1234, "b": 1}]),
        ('a\tb\n"x" y\t1\n', {"quoting": False}, [{"a": '"x" y', "b": 1}]),
        ("t\na\nb\nc; d\n", {}, [{"t": t} for t in ("a", "b", "c; d")]),
        (",0\n0,1.5\n1,2.5\n", {}, [{"f0": 0, "0": 1.5}, {"f0": 1, "0": 2.5}]),
        ('x\n1\n""\n \n3\n', {}, [{"x": x} for x in (1, None, 3)]),
        ("w\nthe\nw\n", {"header": True}, [{"w": "the"}, {"w": "w"}]),
        ("w,n\nof,5\ntotal,3\n", {}, [{"w": "of", "n": 5}, {"w": "total", "n": 3}]),
        ('w,a,b\n0.5,"1,2",101 202\n', {}, [{"w": 0.5, "a": "1,2", "b": "101 202"}]),
        ('n,ids\n1,"101,102,103"\n', {}, [{"n": 1, "ids": "101,102,103"}]),
        ("a;b\n1 234,5;1\n", {}, [{"a": 1234.5, "b": 1}]),
        ('n,t\n1,"a \\"b\\" c"\n', {"quoting": "backslash"}, [{"n": 1, "t": 'a "b" c'}]),
        ("Fruit\n\na,b\nx,y\n", {}, [{"a": "x", "b": "y"}]),
        ("a b\n1 2\n", {"delimiter": " "}, [{"a": 1, "b": 2}]),
        ("by,me\nx,y\n1,2\n3,4\n", {"skip_rows": 1}, [{"x": 1, "y": 2}, {"x": 3, "y": 4}]),
        (
            "n,город\n1,Москва\n".encode("cp1251"),
            {"encoding": "cp1251"},
            [{"n": 1, "город": "Москва"}],
        ),
    ],
)
def test_what_is_worked_out_and_what_options_settle(content, options, expected):
    assert repr(read("t.csv", content, **options)) == repr(expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,a|b\n2,c|d\n", "'delimiter'"),
        ("red,big\nred,small\n", "'header'"),
        ("country,2019,2020\nPeru,1,2\n", "'header'"),
        ("by,me\nx,y\n1,2\n3,4\n", "'skip_rows'"),
        ("a,b\n1,2,3\n4,5,6\n", "'skip_rows'. and 'header'"),
        ('a,b\n"1,234",1\n', "'decimal'"),
        ("a;b\n1.234;1\n", "'decimal'"),
        ("n,kg\n,[kg]\n1,2\n3,4\n", "row of units"),
        ("n,kg\n1,2\n3,4\nTotal,6\n", "line 4: it looks like the total"),
        ("genres\nAction|War\nDrama|Crime\n", "'skip_rows'"),
        ("product,2020-01,2020-02\nN,15,25\nS,25,35\n", "'header'"),
        ("0,1,label\n1.5,2.5,a\n", "'header'"),
        (b"n,x\n1,\xce\xb1\n2,\xff\n", "line 3.*'encoding'"),
        ("a,a\n1,2\n", "two columns 'a'"),
        ("n,город\n1,Москва\n".encode("cp1251"), "'encoding'"),
        ("n,x\n1,Москва\n".encode("cp1251"), "line 2.*'encoding'"),
        ('a,b\n1,2\n3,"x\n4,y\n', "quote in line 3 that is not closed"),
        ("a,b\n1,x\n".encode("utf-16")[:-1], "is cut or not utf-16"),
        (b"PK\x03\x04", "is a zip archive"),
    ],
)
def test_an_ambiguous_or_broken_file_is_not_guessed_at(content, message):
    with pytest.raises(ShoalError, match=rf"t\.csv.*{message}"):
        read("t.csv", content)


def test_bad_rows_are_named_by_line_and_the_rest_are_read():
    content = 'a,b\n1,"x\ny"\n\n2\n3,z\n4,z,z\n5,"z"z\nsix,z\n7,z\n8,z\n9,z\n'
    good, bad = bad_records("t.csv", content, column_types={"a": "int64"})
    assert [row["a"] for row in good] == [1, 3, 7, 8, 9]
    assert [reason.split(":")[0] for reason in bad] == ["line 5", "line 7", "line 8", "line 9"]
    assert "1 cells where 2" in bad[0]
    assert "'six' in the column 'a' is no int64" in bad[3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"1\.csv' has the column 'b', but .*2\.csv"),
        ({"columns": ["a", "b"]}, r"2\.csv' has no column 'b'"),
        ({"columns": ["a"], "column_types": {"a": "integer"}}, "one of pyarrow's names"),
        ({"column_names": ["a"]}, "has 2 columns, but column_names has 1"),
        ({"header": "yes"}, "header must be True or False"),
        ({"delimiter": "::"}, "one ASCII character"),
        ({"encoding": "hex"}, "encoding must be"),
        ({"max_columns": 1}, "raise format_options\\['max_columns'"),
    ],
)
def test_files_or_options_that_do_not_fit(options, message):
    saved("1.csv", "a,b\n1,2\n"), saved("2.csv", "c,A\n3,4\n")
    assert records("*.csv", columns=["a"]) == [{"a": 1}, {"a": 4}]
    with pytest.raises(ShoalError, match=message):
        opened("*.csv", **options)
