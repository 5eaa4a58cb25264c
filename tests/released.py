"""The code of the releases, for tests that today's code opens what they stored."""

import subprocess
from pathlib import Path

from tests.conftest import missing

COMMITS = {
    "0.1.0": "bc7eda48b48569bdff873d74db1e20d48e0adf71",
    "0.2.0": "56b9138388683f5021d48e32b11d7a4ca126e627",
}


def checkout(folder, release="0.1.0") -> Path:
    """Unpacks the released tree into the folder, and returns the folder, for use as PYTHONPATH."""
    command = ["git", "archive", COMMITS[release]]
    archive = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True)
    if archive.returncode:
        missing(f"git's history lacks release {release}: {archive.stderr.decode().strip()}")
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def program_in(folder) -> tuple[str, str]:
    """Python's arguments for the command of the code in that folder, wherever it is run from."""
    run = "runpy.run_module('dedup_transforms', run_name='__main__')"
    return "-c", f"import runpy, sys; sys.path[0] = {str(folder)!r}; {run}"
