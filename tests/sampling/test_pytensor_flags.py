"""`PYTENSOR_FLAGS` where the home directory is not writable."""

import os
import subprocess
import sys

import pytest
from pytensor.configparser import parse_config_string

from bayes_tobitgam.sampling import pytensor_config


@pytest.mark.parametrize(
    "directory", [r"C:\Users\O'Neil\Temp\pytensor-1", "/temp/a,b", '/temp/a "b" #c']
)
def test_pytensor_parses_the_directory_unchanged(directory, monkeypatch):
    monkeypatch.delitem(sys.modules, "pytensor")
    monkeypatch.delenv("PYTENSORRC", raising=False)
    monkeypatch.setenv("PYTENSOR_FLAGS", "floatX=float64")
    monkeypatch.setattr(pytensor_config, "_is_default_compiledir_writable", lambda: False)
    monkeypatch.setattr("tempfile.mkdtemp", lambda prefix: directory)
    monkeypatch.setattr("atexit.register", lambda *arguments, **options: None)
    pytensor_config.ensure_pytensor_compiledir()
    expected = {"base_compiledir": directory, "floatX": "float64"}
    assert parse_config_string(os.environ["PYTENSOR_FLAGS"]) == expected


def test_import_does_not_set_the_flags(tmp_path):
    (tmp_path / "file").touch()
    environment = {name: value for name, value in os.environ.items() if "PYTENSOR" not in name}
    environment["HOME"] = str(tmp_path / "file" / "home")
    script = "import os, bayes_tobitgam; print(os.environ.get('PYTENSOR_FLAGS'))"
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=environment
    )
    assert process.stdout.strip() == "None", process.stderr
