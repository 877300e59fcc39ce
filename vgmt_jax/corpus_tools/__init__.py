"""Builds a parallel corpus from captions and image URLs, as in the VTLM thesis, section 5.1.1."""
