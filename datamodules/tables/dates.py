"""Read dates as days since 1970, and say which inputs they become."""

import re
import time
import warnings
from collections.abc import Mapping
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
_COMPACT = r"^((?:19|20)[0-9]{2})(0[1-9]|1[0-2])([0-3][0-9])((?:[0-9]{4}|[0-9]{6})?)(?:\.0)?$"
_ZONE = r"(?i)(?<=[0-9]:[0-9]{2})(?:\.[0-9]+)?(?: ?[ap]m)? ?(Z|UTC|GMT|[-+][0-9]{2}(?::?[0-9]{2})?)$"
_SEVERAL = "several"  # in place of a zone
_CENTURY = 36525
_EPOCH = pd.Timestamp(0, tz="UTC")
_YEAR, _WEEK, _DAY = 365.2425, 7.0, 1.0


def is_date(cell: str) -> bool:
    """Whether a cell has the form of a date, with or without a time of day."""
    return bool(_DATE.fullmatch(cell)) and not is_number(cell)


def is_compact_date(cell: str) -> bool:
    """Whether a cell is a date in digits alone, such as 20091231."""
    return bool(re.match(_COMPACT, cell))


def read_dates(table: Table, name: str, trained: Mapping[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
    """Each cell as days since 1970, NaN where missing, and the settings under which a model reads later cells.

    `trained` is the column's entry in a model's encoding, which `columns` describes.
    """
    given = {**table.rules.reader.date_settings, **(trained or {})}
    parts = [_read_clock(part, name, given.get("day_first")) for part in table.by_file or [table]]
    orders = {order for _, order in parts} - {None}
    cells = pd.concat([cells for cells, _ in parts], ignore_index=True)
    days, zone = _in_utc(table, name, cells, given)
    latest = given["latest"] if "latest" in given else _latest(table, name, days, cells["short"].to_numpy())
    if latest is not None:
        days = np.where(cells["short"], days - _CENTURY * np.ceil((days - latest) / _CENTURY), days)
    if "latest" not in given:  # later cells may go on into the near future, but not wrap around into the training years
        first, last = np.fmin.reduce(days), np.fmax.reduce(days)
        latest = float(max(last, min((first + last + _CENTURY) / 2, (_today() // _YEAR + 10) * _YEAR)))
    return days, {"day_first": orders.pop() if len(orders) == 1 else None, "zone": zone, "latest": latest}


def _today() -> float:
    return time.time() // 86400 + 2  # which has not ended in any zone


def _latest(table: Table, name: str, days: np.ndarray, short: np.ndarray) -> float:
    """Years of two digits lie in the past, unless they run on from the present."""
    ahead = (days[short] - _today() + _CENTURY / 2) % _CENTURY - _CENTURY / 2
    if (soon := (ahead > 0) & (ahead < 2 * _YEAR)).any() and (np.abs(ahead + _YEAR) <= _YEAR).any():
        row = int(np.flatnonzero(short)[soon.argmax()])
        raise table.error(row, f"{table.cell(name, row)!r} in {name!r} may be in either century. Write years in full.")
    return _today()


def _in_utc(table: Table, name: str, cells: pd.DataFrame, given: Mapping[str, Any]) -> tuple[np.ndarray, str | None]:
    """The days, with times that have no zone taken to be in training's. If that had none, the clock's time counts."""
    days, offsets = cells["days"].to_numpy(copy=True), cells["offset"].dropna().unique()
    shown = _SEVERAL if len(offsets) > 1 else next(iter(offsets), None)
    zone = given.get("zone", table.zones.get(table.heading(name), shown))
    if zone is None:
        minutes = {offset: int(offset[:3]) * 60 + int(offset[0] + offset[4:]) for offset in offsets}
        return days + cells["offset"].map(minutes).to_numpy(np.float64, na_value=0) / 1440, None
    if zone != "UTC" and (naive := cells["offset"].isna().to_numpy() & ~np.isnan(days)).any():
        if zone == _SEVERAL:
            row = int(naive.argmax())
            raise table.error(row, f"{name!r} has no time zone here, and several elsewhere. Add one, such as +01:00.")
        clock = pd.to_datetime(days[naive] * 86400, unit="s").round("ms")
        zoned = clock.tz_localize(zone, ambiguous=np.ones(len(clock), bool), nonexistent="shift_forward")
        days[naive] = (zoned - _EPOCH) / pd.Timedelta(days=1)
    return days, zone


def _offset(mark: str) -> str:
    return "+00:00" if mark.isalpha() else f"{mark[:3]}:{mark[3:].lstrip(':') or '00'}"


def _read_clock(table: Table, name: str, usual_order: bool | None) -> tuple[pd.DataFrame, bool | None]:
    """One file's cells as `days`, the `offset` from UTC and whether the year is `short`; and if the day comes first."""
    cells = table.present(name)
    distinct = pc.unique(cells)
    codes, texts = pc.index_in(cells, distinct).to_numpy(), distinct.to_pandas().astype("string")
    texts = texts.str.replace(_COMPACT, r"\1\2\3T\4", regex=True).str.removesuffix("T")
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
    offsets = texts.str.extract(_ZONE)[0].map(_offset, na_action="ignore").astype(object)
    short = ~texts.str.replace(_ZONE, "", regex=True).str.contains(r"(?<![0-9]:[0-9]{2}\.)(?<![0-9])[0-9]{4}", na=True)
    return pd.DataFrame({"days": days, "offset": offsets, "short": short.astype(bool)}).iloc[codes], day_first


def _days(texts: pd.Series, form: str) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):
        times = pd.to_datetime(texts, format=form, utc=True, errors="coerce").dt.as_unit("us")
    return ((times - _EPOCH.as_unit("us")) / pd.Timedelta(days=1).as_unit("us")).to_numpy(np.float64, copy=True)


def _day_comes_first(table: Table, name: str, parts: pd.DataFrame, usual: bool | None, row: int) -> bool:
    if table.rules.day_first is not None and not table.is_part:
        return table.rules.day_first
    first, second = parts[0].astype(int), parts[2].astype(int)
    usual = usual if table.rules.day_first is None else table.rules.day_first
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
