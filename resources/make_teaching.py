"""Write teaching.csv: a known function of two features, plus noise of variance 0.25."""

from pathlib import Path

import numpy as np
import pandas as pd

rng = np.random.default_rng(0)
x1, x2 = rng.uniform(0, 6, (2, 1600)).round(3)
truth = 2 * np.sin(x1) * np.cos(x2) + 0.3 * x1
table = pd.DataFrame({"x1": x1, "x2": x2, "true_y": truth, "y": truth + rng.normal(0, 0.5, len(truth))})
table.round(3).to_csv(Path(__file__).with_name("teaching.csv"), index=False)
