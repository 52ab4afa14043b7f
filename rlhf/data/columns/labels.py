"""Whether an answer is desirable, and whether a row is to be learned, as people and spreadsheets write it."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterator

from rlhf.data.columns.names import cell, plain_name
from rlhf.data.table import Table
from rlhf.errors import UserError
from rlhf.literals import is_blank
from rlhf.types import Row

# A spreadsheet saves its truth values in its own language.
DESIRABLE = {"true", "yes", "y", "t", "wahr", "vrai", "verdadero", "vero", "verdadeiro", "waar"}
UNDESIRABLE = {"false", "no", "n", "f", "falsch", "faux", "falso", "onwaar"}
ZERO_OR_ONE = re.compile(r"[01]([.,]0{1,2})?(e\+?0+)?")  # With three zeros it could be a thousand.

# As plain names. The first are followed. Under the others, a mark could mean something else, and stops the run.
WEIGHT_COLUMNS = ("weight", "lossweight", "sampleweight", "lossscale", "train", "trainable", "ktotag")
_MAY_WEIGH = re.compile("(loss|sample|example|train|training|pair|row|instance|importance)weights?")
_MAY_WEIGH_ANSWERS = re.compile("weights?|gewicht|poids|peso|权重|importance|advantage")
_MAY_MASK = re.compile(
    "(step|turn|message|assistant|completion)?(loss)?masks?|(train|trainable|loss)(on)?(turns?|messages|indices)"
)
_MAY_EXCLUDE = re.compile("(is)?(skip|excluded?|ignored?|drop|bad|rejected|masked)|(no|skip)loss|maskhistory")
_MAY_JUDGE = re.compile(
    "labels?|(is)?(desirable|correct|accepted|good|valid|approved)|correctness|keep|passed|success|resolved|reward"
    "|thumbs|verdict"
)
_NUMBER = re.compile(r"[-+\u2212]?\d*[.,]?\d+(e[-+]?\d+)?")
_OTHER_VERDICTS = dict.fromkeys(("-1", "bad", "rejected", "incorrect", "wrong", "fail", "failed", "down"), False)
_OTHER_VERDICTS |= dict.fromkeys(("good", "chosen", "accepted", "correct", "right", "pass", "passed", "up"), True)


def read_label(value: object, column: str) -> bool | None:
    """None for a blank cell. A rating or a -1 is refused, since its meaning would be a guess."""
    truth = _truth(value)
    if truth is None and not is_blank(value):
        raise UserError(
            f"{column!r} is {value!r:.40}, which does not say whether the answer is desirable. "
            "Write true or false, 1 or 0, or yes or no. If another column says so, name it with data.label_column."
        )
    return truth


class RowMarks:
    """The columns by which `rlhf sft`'s data says that a row is not to be learned."""

    def __init__(self, table: Table, label_column: str | None, spare_columns: Collection[str]) -> None:
        self._label_column = label_column
        self._weights = [column for column in spare_columns if plain_name(column) in WEIGHT_COLUMNS]
        self._labels = [column for column in spare_columns if plain_name(column) == "label"]
        self.columns = [*filter(None, [label_column]), *self._labels, *self._weights]
        # These leave nothing open. A label of 0 may be a class, and a weight of 0.5 cannot be given.
        self.fully_read = [
            *(column for column in self._labels if _is_read_by(_boolean, table, column)),
            *(column for column in self._weights if _is_read_by(_truth, table, column)),
        ]

    def exclude(self, row: Row) -> bool:
        """`"label": false` is how KTO marks a bad example."""
        if self._label_column:
            label = cell(row, self._label_column)
            if _is_against(label):
                return True
            if _verdict(label) is None:
                read_label(label, self._label_column)  # It refuses all but a blank.
        is_bad = any(_boolean(row.get(column)) is False for column in self._labels)
        return is_bad or any(_truth(row.get(column)) is False for column in self._weights)


def unheeded_marks(
    table: Table, column: str, learns_answers: bool, learns_by_imitation: bool
) -> Iterator[tuple[Callable[[object], bool], str]]:
    """For a column that nothing reads: tests of whether a value would change the loss, each with advice."""
    name = plain_name(column)
    is_weight = name in WEIGHT_COLUMNS or _MAY_WEIGH.fullmatch(name)
    # Beside a prompt alone, a plain `weight` is a quantity, as in kilograms.
    if learns_answers if _MAY_WEIGH_ANSWERS.fullmatch(name) else is_weight:
        advice = ", and rows cannot be weighted. Repeat or remove rows instead."
        yield lambda value: _truth(value) is None and _NUMBER.fullmatch(_spelling(value)) is not None, advice
        yield _is_against, advice
    # Ratings and the names of classes do not say which examples are good.
    if learns_by_imitation and _MAY_JUDGE.fullmatch(name) and _is_read_by(_verdict, table, column):
        yield _is_against, f". If that marks an example that is not to be learned, set 'data.label_column={column}'."
    advice = '. Remove a row that is not to be learned, or give a turn "weight": 0.'
    if learns_answers and _MAY_EXCLUDE.fullmatch(name):
        yield lambda value: _truth(value) is True, advice
    elif learns_answers and _MAY_MASK.fullmatch(name):  # NeMo's `"mask": "User"` says what is done anyway.
        yield lambda value: _truth(value) is not True and _spelling(value) not in ("", "[]", "user"), advice


def _is_against(value: object) -> bool:
    return _verdict(value) is False


def _verdict(value: object) -> bool | None:
    return _OTHER_VERDICTS.get(_spelling(value).removesuffix(".0"), _truth(value))


def _truth(value: object) -> bool | None:
    spelling = _spelling(value)
    if ZERO_OR_ONE.fullmatch(spelling):
        return spelling[0] == "1"
    return spelling in DESIRABLE if spelling in DESIRABLE or spelling in UNDESIRABLE else None


def _boolean(value: object) -> bool | None:
    return {"true": True, "false": False}.get(_spelling(value))


def _is_read_by(read: Callable[[object], bool | None], table: Table, column: str) -> bool:
    return all(is_blank(value := cell(row, column)) or read(value) is not None for row in table)


def _spelling(value: object) -> str:
    """The same for a JSON value and for a CSV file's text."""
    return "" if is_blank(value) else unicodedata.normalize("NFKC", str(value)).strip().casefold()
