"""Model inputs that compare a question and its choices with a movie: lexical, sentence and visual similarities."""
