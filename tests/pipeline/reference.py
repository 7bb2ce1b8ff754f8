"""Reference implementations of the text and fuse stages, which follow their equations literally."""

import numpy as np


def encode_sentence(words, word_vectors):
    """Return the sum of the vectors of `words`, weighted by position encoding."""
    dimension_fractions = np.arange(1, word_vectors.width + 1) / word_vectors.width
    total = np.zeros(word_vectors.width)
    for position, word in enumerate(words, 1):
        position_fraction = position / len(words)
        weights = (1 - position_fraction) - dimension_fractions * (1 - 2 * position_fraction)
        total += weights * word_vectors.get_vectors([word])[0]
    return total


def fuse_line(subshot, sentence, cbp):
    """Return the compact bilinear pooling of one line, after the signed square root and L2 normalization."""
    spectra = []
    for vector, count_sketch in ((subshot, cbp.left), (sentence, cbp.right)):
        sketch = np.zeros(count_sketch.output_width)
        np.add.at(sketch, count_sketch.bucket.numpy(), count_sketch.sign.numpy() * vector)
        spectra.append(np.fft.fft(sketch))
    pooled = np.fft.ifft(spectra[0] * spectra[1]).real
    signed_roots = np.sign(pooled) * np.sqrt(abs(pooled))
    return signed_roots / np.linalg.norm(signed_roots)
