"""JSON Lines files."""

import json


def write_rows(file, rows):
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return file


def read_rows(file):
    return list(map(json.loads, file.read_text().splitlines()))
