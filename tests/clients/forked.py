"""Runs each test in a process of its own, which is forked from one that has imported the test's file.

The clients keep global state, fork ranks, and take seconds to import. So a file imports them only `if SERVING`, and
pays for that once.
"""

import atexit
import functools
import importlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import environment

SERVING = Path(sys.argv[0]) == Path(__file__)
PATIENCE = 900


def extra_packages(name):
    """A folder of packages that would disturb the other tests. The Makefile fills it."""
    folder = Path(sys.prefix, "extra", name)
    assert folder.is_dir(), f"{folder} is missing; `make test-all` installs it"
    return folder


def user_environment(packages=None, **settings):
    """With the modules of the tests and the examples on the path."""
    root = Path(__file__).parents[2]
    folders = [root / "tests" / "clients", root / "tests", root / "examples"]
    folders += [extra_packages(packages)] if packages else []
    path = os.pathsep.join(map(str, filter(None, [*folders, os.environ.get("PYTHONPATH")])))
    return environment(PYTHONPATH=path, OMP_NUM_THREADS="1", LAZULI_COLLECTIVE_TIMEOUT="300", **settings)


def run_program(arguments, folder, **settings):
    """Runs Python in the folder, and returns what it printed. It must succeed."""
    done = subprocess.run(
        [sys.executable, *arguments],
        env=user_environment(**settings),
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def forked(**settings):
    """Makes a test run in a new process, in an empty folder, with these environment variables.

    If the test's file sets `PACKAGES`, that folder of `extra_packages` is on the path. Files that set `SHARE_IMPORTS`
    too are served by one process, so that what they have in common is imported once.
    """

    def decorate(body):
        if SERVING:
            return body

        packages = body.__globals__.get("PACKAGES")
        group = packages if body.__globals__.get("SHARE_IMPORTS") else body.__module__

        @functools.wraps(body)
        def test(**arguments):
            server = _server(group, packages)
            with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile() as output:
                request = body.__module__, body.__name__, arguments, settings, folder, output.name
                pickle.dump(request, server.stdin)
                server.stdin.flush()
                status = server.stdout.readline().strip()
                text = output.read().decode(errors="replace")
            if status != b"0":
                pytest.fail(text, pytrace=False)

        return pytest.mark.xdist_group(group)(test)

    return decorate


def printed():
    """What this test's processes have written so far."""
    sys.stdout.flush()
    return Path("/proc/self/fd/2").read_text()


@functools.cache
def _server(group, packages):
    command = [sys.executable, __file__, group]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = subprocess.Popen(command, env=user_environment(packages), **pipes)
    atexit.register(server.communicate)
    return server


def _serve():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    requests = os.fdopen(os.dup(0), "rb")
    while requests.peek():
        module_name, name, *rest = pickle.load(requests)
        module = importlib.import_module(module_name)
        process = multiprocessing.get_context("fork").Process(
            target=_run, args=(getattr(module, name), *rest)
        )
        process.start()
        process.join()
        print(process.exitcode, file=replies, flush=True)


def _run(body, arguments, settings, folder, output):
    for descriptor in (1, 2):
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), descriptor)
    os.chdir(folder)
    os.environ.update(settings)
    signal.alarm(PATIENCE)
    body(**arguments)


if __name__ == "__main__":
    _serve()
