"""Term weights, for the models' features and for retrieval. A document is a line or a window of lines.

The weights of trained runs depend on these formulas, so a change to one changes the scores of stored runs.
"""

import numpy as np

MIN_SMOOTHED_IDF = 0.1


def compute_idf(document_frequency: np.ndarray, document_count: int | np.ndarray) -> np.ndarray:
    """Return BM25's inverse document frequency, log((N + 1) / (df + 0.5)), which is positive for every term."""
    return np.log((document_count + 1) / (document_frequency + 0.5))


def compute_normalized_idf(document_frequency: np.ndarray, document_count: int | np.ndarray) -> np.ndarray:
    """Return `compute_idf` scaled to (0, 1], where 1 is a term in no document, for comparison across stories."""
    idf = compute_idf(document_frequency, document_count)
    max_idf = np.log(2 * document_count + 2).astype(idf.dtype)
    return idf / max_idf


def compute_smoothed_idf(document_frequency: np.ndarray, document_count: int) -> np.ndarray:
    """Return the add-one IDF of TF-IDF vectors, log((N + 1) / (df + 1)) + `MIN_SMOOTHED_IDF`."""
    return np.log((document_count + 1) / (document_frequency + 1)) + MIN_SMOOTHED_IDF


def compute_sif_weights(relative_frequency: np.ndarray, smoothing: float) -> np.ndarray:
    """Return the smooth inverse frequency a / (a + p) of Arora et al. (2017), where a is `smoothing`."""
    return smoothing / (smoothing + relative_frequency)
