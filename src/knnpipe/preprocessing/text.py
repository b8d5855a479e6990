"""The TF-IDF weights and the topics of hashed tokens. ``tokens`` has a row per text, padded with zeros."""

from typing import ClassVar

import numpy as np

from knnpipe.datasets.text import HASH_BITS
from knnpipe.preprocessing.random_effects import SparseMatrix
from knnpipe.utils import blas

N_TOPICS = 6
_N_BUCKETS = 2**20
_MAX_SVD_ROWS = 4000
_BATCH_ELEMENTS = 2**22
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 divided by the golden ratio, as in Fibonacci hashing.


def hash_texts(tokens: np.ndarray) -> np.ndarray:
    """Return an int64 hash of each row, whose values are integers."""
    multipliers = np.full(tokens.shape[1], _HASH_MULTIPLIER).cumprod()
    return (tokens.astype(np.int64).view(np.uint64) @ multipliers).view(np.int64)


def find_hashes(sorted_hashes: np.ndarray, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return an index into ``sorted_hashes`` for each of ``hashes``, and a mask of those that it contains."""
    indices = np.searchsorted(sorted_hashes, hashes).clip(max=len(sorted_hashes) - 1)
    return indices, sorted_hashes[indices] == hashes


def count_terms(tokens: np.ndarray) -> SparseMatrix:
    """Return the counts of words, stems and bigrams, of shape (n_texts, _N_BUCKETS)."""
    sparse = blas.import_library("scipy.sparse")
    batches = []
    for batch in np.array_split(tokens, tokens.size // _BATCH_ELEMENTS + 1):
        words, stems = np.divmod(batch.astype(np.uint64), np.uint64(2**HASH_BITS))
        bigrams = (words[:, :-1] * _HASH_MULTIPLIER + words[:, 1:]) * _HASH_MULTIPLIER
        bigrams = (bigrams >> np.uint64(40)) * (words[:, 1:] > 0)  # The high bits are the most uniform.
        hashes = np.hstack([words, stems, bigrams])
        rows, positions = np.nonzero(hashes)
        buckets = (hashes[rows, positions] % _N_BUCKETS).astype(np.int32)
        ones = np.ones(len(rows), np.float32)
        batches.append(sparse.csr_matrix((ones, (rows, buckets)), shape=(len(batch), _N_BUCKETS)))
    return sparse.vstack(batches, "csr")


def select_vocabulary(counts: SparseMatrix) -> tuple[np.ndarray, np.ndarray]:
    """Return the hash buckets that occur in at least two texts, and their inverse document frequencies."""
    buckets, document_counts = np.unique(counts.indices, return_counts=True)
    is_shared = document_counts >= 2
    return buckets[is_shared].astype(np.int32), 1 + np.log((1 + counts.shape[0]) / (1 + document_counts[is_shared]))


def compute_tfidf(counts: SparseMatrix, vocabulary: np.ndarray, idf: np.ndarray) -> SparseMatrix:
    """Return the l2-normalized matrix of sublinear TF-IDF weights, of shape (n_texts, len(vocabulary))."""
    tfidf = counts[:, vocabulary]
    tfidf.data = ((1 + np.log(tfidf.data)) * idf[tfidf.indices]).astype(np.float32)
    norms = np.sqrt(np.ravel(tfidf.power(2).sum(axis=1)))
    tfidf.data /= norms.repeat(np.diff(tfidf.indptr))
    return tfidf


def compute_topics(tfidf: SparseMatrix) -> np.ndarray:
    """Return the leading right singular vectors of a row sample, of shape (n_terms, n_topics)."""
    sample = tfidf[:: tfidf.shape[0] // _MAX_SVD_ROWS + 1]
    terms = np.unique(sample.indices)
    topics = np.zeros((tfidf.shape[1], min(N_TOPICS, sample.shape[0], len(terms))), np.float32)
    if topics.size:
        svd = blas.import_library("sklearn.utils.extmath").randomized_svd
        topics[terms] = svd(sample[:, terms], topics.shape[1], n_oversamples=4, n_iter=2, random_state=0)[2].T
    return topics


class Format4TextEncoder:
    """The fitted encoder of a text column in model formats 3 and 4, which looks up the features of a training text."""

    replaces_columns: ClassVar[bool] = True
    vocabulary_: np.ndarray
    idf_: np.ndarray
    coefficients_: np.ndarray  # (n_terms, n_scores + n_topics)
    intercepts_: np.ndarray
    training_hashes_: np.ndarray  # Of the unique training texts, sorted.
    training_features_: np.ndarray  # The cross-fitted output for each of `training_hashes_`.

    def get_source_indices(self, columns: np.ndarray) -> np.ndarray:
        return columns[:1].repeat(len(self.intercepts_))

    def transform(self, values: np.ndarray) -> np.ndarray:
        indices, is_known = find_hashes(self.training_hashes_, hash_texts(values))
        features = self.training_features_[indices].astype(float)
        if not is_known.all():
            tfidf = compute_tfidf(count_terms(values[~is_known]), self.vocabulary_, self.idf_)
            features[~is_known] = tfidf @ self.coefficients_ + self.intercepts_
        return features
