"""Beam search, forced decoding and `Translator`."""
