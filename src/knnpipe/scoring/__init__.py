"""Scores of predictions, their bootstrap confidence intervals, and paired comparisons."""
