"""Compares runs on one self-contained HTML page, with each table also as LaTeX and JSON."""
