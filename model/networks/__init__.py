"""The question-answering models. `ops` has the optimized operations that they are built from."""
