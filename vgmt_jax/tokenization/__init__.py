"""Text to token ids and back, sentence boundaries and language tags."""
