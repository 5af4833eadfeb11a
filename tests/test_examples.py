"""The programs in examples/."""

import pytest
from sklearn.metrics import f1_score

from examples import segmentation


@pytest.mark.slow
def test_each_lab_gets_its_own_outlines():
    model, scores = segmentation.main()
    assert min(scores[f"test/dice/{lab}"] for lab in segmentation.LABS) > 0.85
    images, masks = segmentation.discs(16, *segmentation.LABS["generous"]).tensors
    dice = {lab: f1_score(masks.flatten(), model(images, lab).argmax(1).flatten()) for lab in segmentation.LABS}
    assert dice["tight"] < dice["exact"] < dice["generous"] == pytest.approx(scores["test/dice/generous"], abs=0.03)
