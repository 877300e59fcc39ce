"""Reads a rendered report."""

import json


def read_tables(page):
    """Returns each table's rows by title, from the JSON blocks of a page parsed by lxml."""
    tables = [json.loads(block.text) for block in page.find_class("json")]
    return {table["title"]: table["rows"] for table in tables}
