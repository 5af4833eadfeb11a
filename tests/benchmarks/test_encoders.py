"""The encoders' benchmark runs, at a size that measures nothing."""

import pytest

from benchmarks import encoders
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
    printed = capsys.readouterr().out
    assert "| All 10 | The 9 new texts |" in printed
    assert "| functional minus pooled |" in printed
