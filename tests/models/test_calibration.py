"""The probability calibration of the learned model."""

import numpy as np
import pytest

from knnpipe.models.learned.calibration import ProbabilityCalibrator


@pytest.mark.parametrize(("prevalence", "is_rare"), [(0.03, True), (0.4, False)])
def test_base_probability_ranks_equal_votes_if_a_class_is_rare(prevalence, is_rare):
    rng = np.random.default_rng(0)
    labels = (rng.uniform(size=2000) < prevalence).astype(int)
    base = rng.uniform(0.01, 0.5, 2000) / (1 + labels)  # It is lower for the positive rows.
    votes, base = np.tile([1 - prevalence, prevalence], (2000, 1)), np.column_stack([1 - base, base])
    probabilities = ProbabilityCalibrator.from_votes(votes, base, labels).predict_proba(votes, base)
    assert (np.corrcoef(probabilities[:, 1], base[:, 1])[0, 1] > 0) == is_rare
