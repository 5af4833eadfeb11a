"""The encoders' benchmark runs, at a size that measures nothing."""

import pytest

from benchmarks import encoders
from tests.benchmarks.test_scripts import means, rows
from tests.encoders import reviews, text_model


@pytest.mark.slow
def test_text(tmp_path, capsys, monkeypatch):
    for name, value in {"RATES": [0.01], "EPSILONS": [0.1], "TEXT_EPOCHS": 1}.items():
        monkeypatch.setattr(encoders, name, value)
    frame = reviews(60)[["shop", "review", "rating"]].set_axis(["task", "text", "target"], axis=1)
    frame.loc[59, "text"] = frame["text"][0]
    (tmp_path / "sites" / "extra").mkdir(parents=True)
    frame.to_csv("sites/fdu_mtl.csv", index=False)
    frame.assign(split=["train"] * 50 + ["test"] * 10).to_csv("sites/extra/fdu_mtl.csv")
    options = "--tokens 8 --seeds 1 --tuning_seeds 1 --methods pooled functional"
    encoders.main(f"text . work --encoder {text_model(tmp_path / 'bert')} {options}".split())
    table = rows(capsys)
    assert table[0][-2:] == ["All 10", "The 9 new texts"]
    errors = means(table, -2)
    assert errors["functional minus pooled"] == pytest.approx(errors["functional"] - errors["pooled"], abs=0.11)
    assert errors["pooled"] % 10 == 0  # two shops with five test texts each
