"""Other devices and other systems, as far as a CPU under Linux can show."""

import ast
import json
import os
import subprocess
import sys

from support.commands import ROOT

# The modules of Python's library that its manual gives for Unix alone.
UNIX_ONLY = {"curses", "fcntl", "grp", "posix", "pty", "pwd", "readline", "resource", "syslog", "termios", "tty"}


def test_pretend_gpus_give_the_cpus_results(tmp_path):
    """`support/on_pretend_gpus.py` has the cases. To run only some, give it their names after the report's."""
    report = tmp_path / "failures.json"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]), "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-m", "support.on_pretend_gpus", report], env=environment, check=True)
    outcomes = json.loads(report.read_text(encoding="utf-8"))
    assert {"circuits on one GPU", "circuits on two GPUs", "training", "copies", "refusals"} <= outcomes.keys()
    failures = [f"{name}:\n{failure}" for name, failure in outcomes.items() if failure]
    assert not failures, "\n".join(failures)


def imports_on_windows(node):
    """What some code imports, less what follows `if sys.platform == "win32": return`. Text for `python -c` counts."""
    if isinstance(node, ast.Import):
        yield from (alias.name.partition(".")[0] for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield node.module.partition(".")[0]
    elif isinstance(node, ast.Constant) and str(node.value).startswith("import "):
        yield from node.value.partition(";")[0].replace(",", " ").split()[1:]
    for child in ast.iter_child_nodes(node):
        yield from imports_on_windows(child)
        is_for_windows = isinstance(child, ast.If) and ast.unparse(child.test) == "sys.platform == 'win32'"
        if is_for_windows and isinstance(child.body[-1], ast.Return):
            return


def test_nothing_imports_a_module_that_windows_lacks():
    control = "import os, pwd\ndef f():\n    from fcntl import flock\n    run('import resource, sys; pass')"
    assert UNIX_ONLY & set(imports_on_windows(ast.parse(control))) == {"pwd", "fcntl", "resource"}
    for path in [*(ROOT / "lnf_lens").rglob("*.py"), *(ROOT / "scripts").glob("*.py")]:
        assert not UNIX_ONLY & set(imports_on_windows(ast.parse(path.read_text(encoding="utf-8")))), path
