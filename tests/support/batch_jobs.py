"""Files of rows, and `crosswind batch` on a tiny model."""

import json

from crosswind.entrypoints.cli import main

ENGINE = ["--device", "cpu", "--dtype", "float32", "--num-gpu-blocks-override", "256"]


def write_rows(path, rows):
    path.write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows), encoding="utf-8")
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def words(model, source, output, *flags):
    return ["batch", *map(str, [model, "-i", source, "-o", output, *ENGINE, *flags])]


def batch(model, source, output, *flags):
    return main(words(model, source, output, *flags))
