"""A workbook gives the rows of the same table as CSV, or a message."""

import zipfile
from datetime import date, datetime, time

import openpyxl
import pytest

from rlhf.errors import UserError
from tests.data.loading import demonstrations, prompts
from tests.support.tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
HEADER = ["question", "answer"]
QUIZ = [HEADER, ["Why?", "So"]]


def save(path, rows=None, number_format=None, hidden=(), **sheets):
    book = openpyxl.Workbook()
    for title, own in ({"Quiz": rows} if rows else sheets).items():
        sheet = book.create_sheet(title)  # The first sheet stays empty.
        sheet.sheet_state = "hidden" if title in hidden else "visible"
        for row in own:
            sheet.append(row)
        if number_format:
            sheet["B2"].number_format = number_format
    book.save(path)
    return path


def rewrite(path, old, new):
    """For what other programs store, and openpyxl cannot."""
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    assert any(old in text for text in parts.values())
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in parts.items():
            archive.writestr(name, text.replace(old, new))
    return path


def answers(path, **keys):
    return [prompt.columns["answer"] for prompt in prompts(path, TOKENIZER, **keys).train]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.xlsx"


def test_it_is_the_same_data_as_the_csv_file(path, tmp_path):
    (tmp_path / "a.csv").write_text('question,answer\n"Say ""no"",\nthen stop",007\nHow many?,7\nWhy?,\n')
    rows = [["Autumn quiz"], [], [None, *HEADER], [0, 'Say "no",_x000D_\nthen stop', "007"], [], [1, "How many?", 7]]
    save(path, [*rows, [2, "Why?"], [None, " "], ["Total", None, 14], ["", ""]])
    rewrite(path, 'dimension ref="A1:C10"', 'dimension ref="A1"')
    for load in (prompts, demonstrations):
        workbook, csv = load(path, TOKENIZER).train, load(tmp_path / "a.csv", TOKENIZER).train
        assert list(workbook) == list(csv) and workbook.fingerprint == csv.fingerprint
    assert workbook.parts[0].table.where(1).endswith("a.xlsx (Quiz), row 6")


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (7.0, None, "7"),
        (1.1 * 3, None, "3.3"),
        (1e-7, None, "0.0000001"),
        (1234.567, '#,##0.00 "km/h"', "1234.567"),
        (7, "000", "007"),
        (0.07, "0%", "7%"),
        (0.125, "0%", "12.5%"),
        (7, '0"%"', "7"),
        (True, None, "TRUE"),
        (date(2024, 1, 2), "dd/mm/yyyy", "2024-01-02"),
        (datetime(2024, 1, 2, 10, 30), None, "2024-01-02 10:30:00"),
    ],
)
def test_a_cell_becomes_text(path, value, number_format, text):
    assert answers(save(path, [HEADER, ["Q", value]], number_format)) == [text]


@pytest.mark.parametrize(
    ("value", "number_format", "message"),
    [
        ("#DIV/0!", None, "holds the error #DIV/0!"),
        ("=3+4", None, "never to have been calculated"),
        (date(2024, 1, 2), "d-mmm", "a typed 1/2"),
        (time(3, 4), None, "or 3:4"),
        (1 / 3, "# ?/?", "a fraction"),
    ],
)
def test_a_cell_that_may_not_be_what_was_typed_is_refused(path, value, number_format, message):
    with pytest.raises(UserError, match=rf"a\.xlsx \(Quiz\), cell B2: .*{message}"):
        answers(save(path, [HEADER, ["Q", value]], number_format))


def test_a_formula_gives_its_stored_result(path):
    def with_result(kind, result):
        save(path, [HEADER, ["Q", "=X"]])
        with zipfile.ZipFile(path) as archive:
            stored = archive.read("xl/worksheets/sheet2.xml").decode().partition('<c r="B2"')[2].partition("</c>")[0]
        return rewrite(path, stored, f' t="{kind}"><f>X</f><v>{result}</v>')

    assert answers(with_result("n", 7)) == ["7"]
    assert answers(with_result("str", "")) == [""]
    with pytest.raises(UserError, match="never to have been calculated"):
        answers(with_result("n", 0))


@pytest.mark.parametrize("mark", ["auto", "comma"])
def test_a_number_keeps_its_point_beside_texts_with_commas(path, mark):
    assert answers(save(path, [HEADER, ["Q", 1.125], ["R", "0,5 m"]]), decimal_mark=mark) == ["1.125", "0.5 m"]


def test_sheets_are_splits_unless_they_are_hidden(path):
    sheets = {"Spring": QUIZ, "Autumn": [HEADER, ["How?", "Thus"]]}
    with pytest.raises(UserError, match=r"Set data\.split to one of 'Spring', 'Autumn'"):
        answers(save(path, **sheets))
    data = prompts(path, TOKENIZER, split="Autumn", eval_split="Spring")
    assert (data.train[0].raw, data.eval[0].raw) == ("How?", "Why?")
    with pytest.raises(UserError, match="has the sheets 'Spring', 'Autumn'"):
        answers(path.parent)
    assert answers(save(path, hidden=["Spring"], **sheets)) == ["Thus"]


def test_a_folder_of_workbooks_is_read_while_one_is_open(tmp_path):
    save(tmp_path / "quiz.xlsx", QUIZ)
    (tmp_path / "~$quiz.xlsx").write_text("Ann")
    assert answers(tmp_path) == ["So"]
    (tmp_path / "quiz.csv").write_text("question,answer\nWhy?,From the text file\n")
    assert answers(tmp_path) == ["From the text file"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("~$a.xlsx", b"Ann", "lock file"),
        ("a.xls", b"\xd0\xcf\x11\xe0", r"must end in .* \.xlsx"),
        ("a.xlsx", b"\xd0\xcf\x11\xe0", "If it has a password"),
        ("a.xlsx", b"PK\x03\x04", "is damaged"),
    ],
)
def test_a_file_that_cannot_be_opened(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        answers(tmp_path / name)


def test_formatting_beyond_the_table_adds_nothing(path):
    styled = "".join(f'<row r="{number}"><c r="XFD{number}" s="0"/></row>' for number in range(3, 20))
    assert answers(rewrite(save(path, QUIZ), "</row></sheetData>", f"</row>{styled}</sheetData>")) == ["So"]


def test_what_other_programs_store(path):
    assert answers(save(path, [HEADER, ["Q", "a_x000a_b_x0009_c_x0041_"]])) == ["a\nb\tc_x0041_"]
    dated = save(path, [HEADER, ["Q", date(2024, 1, 2)]])
    assert answers(rewrite(dated, 't="n"><v>45293<', 't="d"><v>2024-01-02<')) == ["2024-01-02"]
    with pytest.raises(UserError, match="cannot be read as a workbook"):
        answers(rewrite(save(path, [HEADER, ["Q", 7]]), '<c r="B2"', '<c r="B2" s="99"'))


def test_a_value_beside_the_table_is_refused(path):
    with pytest.raises(UserError, match=r"row 3: the header names 2 columns, .* Name the other columns"):
        answers(save(path, [*QUIZ, ["How?", "Thus", "or so"]]))
