"""Text processing: decoding, subtitle parsing, tokenization and sentence vectors."""
