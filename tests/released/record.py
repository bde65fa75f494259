"""Runs the released commit, and writes files/surface.json: `python -m tests.released.record`."""

import json
import tempfile
from pathlib import Path

from tests.released import surface
from tests.released.trees import FILES, Tree, write_model


def write(sections):
    """One line for each entry of each section."""

    def lines(entries):
        return ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())

    parts = (f' "{title}": {{\n{lines(entries)}\n }}' for title, entries in sections.items())
    (FILES / "surface.json").write_text("{\n" + ",\n".join(parts) + "\n}\n")


def documented(shape, page):
    """The fields of a JSON shape that the page names."""
    if not isinstance(shape, dict):
        return shape
    return {field: documented(inner, page) for field, inner in shape.items() if field == "[]" or f"`{field}`" in page}


def main(code, model):
    old = Tree.released(code)
    write_model(model)
    with old.serve(model) as service:
        old.visit(service.address, model / "answers.npz")
        outputs = old.outputs(service.address, model)
    outputs["plan"] = documented(outputs["plan"], (code / "docs/planning.md").read_text())
    write(json.loads(old.python(surface.__file__)) | {"outputs": outputs})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as code, tempfile.TemporaryDirectory() as model:
        main(Path(code), Path(model))
