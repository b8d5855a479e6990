"""Transformers from the rows of a `Dataset` to the matrix in which distances are computed."""
