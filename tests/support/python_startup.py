"""Runs a test's code at the start of every Python that the test starts."""

import os


def startup_variables(folder, code):
    """Makes `folder`, with `code` as its `sitecustomize`. Returns the variables that put it first."""
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))}
