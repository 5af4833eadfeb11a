"""One value in two spellings, and two values in one."""

import numpy as np
import pytest

from tests.datamodules.helpers import gathered
from tests.datamodules.tables.helpers import column, cycled, for_prediction, notes, plots, read, served, sizes

SPELLINGS = {
    "decimals": (("1", "2", "3"), ("1.0", "2.0", "3.00")),
    "as R writes large numbers": (("100000", "200000", "3"), ("1e+05", "2e+05", "3")),
    "case": (("elm", "fir", "oak"), ("Elm", "FIR", "oak")),
    "spaces": (("a b", "c d", "e"), ("a  b", "c\N{NO-BREAK SPACE}d", " e")),
    "composed accents": (("é", "ö", "e"), ("e\u0301", "o\u0308", "e")),
}
ROLES = {"site": {}, "kind": {"categorical": ["kind"]}, "y": {"task": "classification"}}


def spelt(name, usual, other=None):
    """The last twelve rows have the other spelling."""
    order = np.random.default_rng(1).permutation(60) % 3
    cells = [(other if other and row >= 48 else usual)[index] for row, index in enumerate(order)]
    return plots().assign(**{name: cells})


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("kind", SPELLINGS)
def test_two_spellings_give_the_clean_result_with_a_note(kind, role):
    clean = served(read(spelt(role, SPELLINGS[kind][0]), **ROLES[role]))
    data = read(spelt(role, *SPELLINGS[kind]), **ROLES[role])
    assert served(data) == clean and "are taken as one value" in notes(data)


@pytest.mark.parametrize("kind", SPELLINGS)
def test_prediction_reads_another_spelling_as_the_model_knows_it(kind):
    usual, other = (plots().assign(site=cycled(*cells), kind=cycled(*cells)) for cells in SPELLINGS[kind])
    spec = read(usual, categorical=["kind"]).spec
    assert for_prediction(other, spec) == for_prediction(usual, spec)
    assert for_prediction(other, spec)[0][:3] == list(SPELLINGS[kind][0])


def test_prediction_reads_codes_whose_zeros_a_spreadsheet_took():
    usual = plots().assign(site=cycled("007", "010", "120"), zip=cycled("00501", "02139"))
    stripped = usual.assign(site=cycled("7", "10", "120"), zip=cycled("501", "2139"))
    spec = read(usual).spec
    assert for_prediction(stripped, spec) == for_prediction(usual, spec)


def test_prediction_reads_one_and_zero_as_the_true_and_false_of_training():
    usual = plots().assign(flag=cycled(True, False))
    spec = read(usual).spec
    assert for_prediction(usual.assign(flag=cycled(1, 0)), spec) == for_prediction(usual, spec)


def test_a_group_in_two_spellings_stays_on_one_side():
    people = np.arange(60) % 10
    cells = [f"{person}.0" if row >= 30 else str(person) for row, person in enumerate(people)]
    data = read(plots().assign(site="a", person=cells, depth=people + 0.5).drop(columns="kind"), group="person")
    train, test = (
        {row[0] for row in gathered(loader, "inputs")}
        for loader in (data.constraint_dataloader(), data.test_dataloader())
    )
    assert len(test) == 2 and not train & test


def test_leading_zeros_keep_names_apart_with_a_note():
    data = read(plots().assign(site=cycled("1", "001")))
    assert sizes(data) == {"001": 30, "1": 30} and "'001', '1' are kept apart" in notes(data)


@pytest.mark.parametrize("labels", [["250.1", "250.10", "401.9"], ["01", "02"], ["1e3", "1e4", "x"], ["False", "True"]])
def test_classes_come_back_as_typed(labels):
    assert read(plots().assign(y=cycled(*labels)), task="classification").spec["classes"] == labels


def test_merging_can_be_switched_off_in_every_role_and_prediction_follows():
    genes = cycled("AA", "Aa", "aa")
    frame = plots().assign(site=genes, kind=genes, y=np.roll(genes, 1))
    data = read(frame, merge_spellings=False)
    assert set(data.spec["domains"]) == set(data.spec["classes"]) == {"AA", "Aa", "aa"}
    assert column(data, "kind")["categories"] == 3
    domains, inputs = for_prediction(frame.assign(width="30", depth="2"), data.spec)
    assert domains == list(genes) and len(set(map(tuple, inputs))) == 3
