"""Exact k-nearest-neighbor search by filter and refine.

A fast filter with a proven lower bound selects candidates, which are then reranked by their float64 distance. Every
strategy therefore returns the same result as a float64 brute-force search.

- `query`, `index` and `metrics` are the interface.
- `brute_force`, `kd_tree` and `inverted_file` are the search strategies.
- `pairwise` has the indexes of SciPy's metrics and of the user's functions.
- `quantization` and `sketches` derive the lower bounds, and `candidates` reranks the rows that pass them.
- `distance`, `selection`, `microkernels` and `simd` hold the innermost loops.

A *row* is an index into the training matrix. A *position* is an index into the order in which a strategy stores the
rows. Kernels do not allocate, so their callers pass scratch arrays. A *sketch* is a low-dimensional projection of a
row. A *microkernel* is a SIMD loop that estimates the distances from a few queries to a *panel* of interleaved rows.
"""
