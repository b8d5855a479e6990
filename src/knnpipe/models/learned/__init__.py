"""The ``learned`` model: a base prediction, corrected by kriging in a learned embedding.

1. `gam` fits an additive model, which gives the base prediction. `additive` defines its basis functions.
2. `embedding` initializes two embeddings from that model, and `metric_learning` optimizes them to minimize the
   leave-one-out error of kriging.
3. `kriging` corrects the base prediction with the residuals of the K nearest rows.
4. In classification, `calibration` converts the result to probabilities.
"""
