"""A story's tokens, stems and n-grams, indexed once for all of the matcher's questions about it."""

from collections.abc import Sequence
from itertools import chain

import regex
import torch
from torch.nn.functional import embedding_bag, normalize

from model.features.stems import count_stems
from pipeline.text.sentences import WordVectors, tokenize
from pipeline.text.terms import get_stemmer

MID_SENTENCE_CAPITALIZED = regex.compile(r"(?<=[\w,] )\p{Lu}\w+")
INDEX_BYTES_PER_TOKEN = 500  # an estimate for `stem_positions` and `ngram_lines`

type Ngram = tuple[str, ...]


class StoryIndex:
    """Shapes: n lines, t tokens, v distinct words, d embedding width."""

    def __init__(self, lines: Sequence[str], source: str, encoder: WordVectors, language: str) -> None:
        self.source = source
        self.encoder = encoder
        self.stem_word = get_stemmer(language)
        self.corpus_counts = count_stems(encoder, language)
        self.line_count = len(lines)

        tokenized_lines = [tokenize(line) or [""] for line in lines]  # an empty line has one token, with a zero vector
        words = list(chain.from_iterable(tokenized_lines))
        vocabulary = list(dict.fromkeys(words))
        word_ids = {word: index for index, word in enumerate(vocabulary)}
        self.tokens = torch.tensor([word_ids[word] for word in words])  # (t,): word IDs
        self.token_lines = torch.repeat_interleave(torch.tensor(list(map(len, tokenized_lines))))  # (t,)
        self.line_offsets = torch.searchsorted(self.token_lines, torch.arange(self.line_count))  # (n,)

        is_word = torch.tensor([[bool(word)] for word in vocabulary])
        self.unit_vectors = normalize(torch.from_numpy(encoder.get_vectors(vocabulary))) * is_word  # (v, d)
        weighted_vectors = self.unit_vectors * torch.from_numpy(encoder.get_sif_weights(vocabulary))[:, None]
        self.line_embeddings = embedding_bag(self.tokens, weighted_vectors, self.line_offsets, mode="sum")  # (n, d)

        lowercase_words = {word for line in lines for word in line.split() if word.islower()}
        self.proper_nouns = find_capitalized_words("\n".join(lines)) - lowercase_words

        self.stem_positions: dict[str, list[int]] = {}
        for position, word in enumerate(words):
            self.stem_positions.setdefault(self.stem_word(word), []).append(position)
        self.ngram_lines: dict[Ngram, list[int]] = {}
        for line_index, line in enumerate(tokenized_lines):
            stems = list(map(self.stem_word, line))
            for ngram in list_ngrams(stems, 2) + list_ngrams(stems, 3):
                self.ngram_lines.setdefault(ngram, []).append(line_index)

    @property
    def nbytes(self) -> int:
        return self.line_embeddings.nbytes + self.unit_vectors.nbytes + INDEX_BYTES_PER_TOKEN * len(self.tokens)


def find_capitalized_words(text: str) -> set[str]:
    """Return the tokens of the words that are capitalized in the middle of a sentence."""
    return set(tokenize(" ".join(MID_SENTENCE_CAPITALIZED.findall(text))))


def list_ngrams(stems: Sequence[str], length: int) -> list[Ngram]:
    return list(zip(*(stems[start:] for start in range(length)), strict=False))
