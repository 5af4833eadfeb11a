"""Read dates as days since 1970, and say which inputs they become."""

import re
import warnings
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from datamodules.tables.numbers import is_number
from datamodules.tables.table import Table

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIME = r"(?:,?[ T:_].*)?"
_YEAR_LAST = rf"^([0-9]{{1,2}})([-/.]) ?([0-9]{{1,2}})[-/.] ?([0-9]{{4}}|[0-9]{{2}})({_TIME})$"
_IN_WORDS = (
    rf"(?:[a-z]{{3,9}},? )?(?:[0-9]{{1,2}}(?:st|nd|rd|th|\.)?[-/ ]?{_MONTH}[-/, ]*[0-9]{{2,4}}"
    rf"|{_MONTH}[- ][0-9]{{1,2}}(?:st|nd|rd|th)?[-, ]+[0-9]{{4}}|[0-9]{{4}}[-/ ]{_MONTH}[-/ ][0-9]{{1,2}}){_TIME}"
)
_DATE = re.compile(rf"[0-9]{{4}}[-/.][0-9]{{1,2}}[-/.][0-9]{{1,2}}{_TIME}|{_YEAR_LAST}|{_IN_WORDS}", re.IGNORECASE)
_YEAR_FIRST = r"[0-9]{4}(?:[-/.][0-9]{1,2}|[0-9]{4}|-?Q[1-4])"
_EPOCH = pd.Timestamp(0, tz="UTC")
_YEAR, _WEEK, _DAY = 365.2425, 7.0, 1.0


def is_date(cell: str) -> bool:
    """Whether a cell has the form of a date, with or without a time of day."""
    return bool(_DATE.fullmatch(cell)) and not is_number(cell)


def read_dates(table: Table, name: str, usual_order: bool | None = None) -> tuple[np.ndarray, bool | None]:
    """Each cell as days since 1970, NaN where missing, and whether the day comes first in cells like 01/02/2020."""
    cells = table.present(name)
    distinct = pc.unique(cells)
    codes, texts = pc.index_in(cells, distinct).to_numpy(), distinct.to_pandas().astype("string")
    iso, day_first = texts.where(texts.str.match(_YEAR_FIRST, na=False)), None
    rest = texts[iso.isna()].dropna()
    if len(parts := rest.str.extract(_YEAR_LAST).dropna()):
        day_first = _day_comes_first(table, name, parts, usual_order, int((codes == parts.index[0]).argmax()))
        day, month = (parts[0], parts[2]) if day_first else (parts[2], parts[0])
        century = np.where(parts[3].str.len() == 4, "", np.where(parts[3] < "69", "20", "19"))
        iso[parts.index] = century + parts[3] + "-" + month.str.zfill(2) + "-" + day.str.zfill(2) + parts[4]
    days = _days(iso, "ISO8601")
    worded = rest[rest.str.fullmatch(_IN_WORDS, case=False)].str.replace(r"(?<=[A-Za-z]{3}[0-9]{4}):", " ", regex=True)
    if len(others := pd.concat([iso[np.isnan(days)].dropna(), worded])):
        others = others[~others.str.match(r"[0-9]{4}[-/.](?:1[3-9]|[2-9][0-9])")]  # pandas would swap month and day
        days[others.index] = _days(others, "mixed")
    if (unread := (np.isnan(days) & texts.notna().to_numpy())[codes]).any():
        row = int(unread.argmax())
        raise table.error(
            row,
            f"{table.cell(name, row)!r} in {name!r} is not a date like the others. Write it like 2024-01-31, or list "
            "it under `missing`.",
        )
    return days[codes], day_first


def _days(texts: pd.Series, form: str) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):
        times = pd.to_datetime(texts, format=form, utc=True, errors="coerce").dt.as_unit("us")
    return ((times - _EPOCH.as_unit("us")) / pd.Timedelta(days=1).as_unit("us")).to_numpy(np.float64, copy=True)


def _day_comes_first(table: Table, name: str, parts: pd.DataFrame, usual: bool | None, row: int) -> bool:
    if table.rules.day_first is not None:
        return table.rules.day_first
    first, second = parts[0].astype(int), parts[2].astype(int)
    if (first > 12).any() or (second > 12).any():
        return bool((first > 12).sum() >= (second > 12).sum())
    if usual is not None:
        return usual
    if (parts[1] == ".").all():  # nobody writes the month first with points
        return True
    raise table.error(
        row,
        f"{table.cell(name, row)!r} in {name!r} may begin with the day or the month. Set `day_first` to true or false.",
    )


def written(days: float) -> str:
    """A number of days since 1970 as a date."""
    return str(np.datetime64(int(np.floor(days)), "D"))


def parts_for(days: np.ndarray) -> list[dict[str, Any]]:
    """The time itself, and its place in the year, week and day where the given dates go round these twice."""
    span = np.ptp(days) if len(days) else 0
    periods = [period for period in (_YEAR, _WEEK, _DAY) if span >= 2 * period and np.ptp(days % period) > 0]
    waves = [{"period": period, "wave": wave} for period in periods for wave in ("sin", "cos")]
    return [{"period": None, "wave": None}, *waves]


def part_of(days: np.ndarray, part: dict[str, Any]) -> np.ndarray:
    """One of a date's inputs."""
    if part["period"] is None:
        return days
    return (np.sin if part["wave"] == "sin" else np.cos)(2 * np.pi * (days % part["period"]) / part["period"])
