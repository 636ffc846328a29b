"""Tokenizers: SentencePiece, Hugging Face and bytes."""
