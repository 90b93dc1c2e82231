"""layerboard, installed into fresh environments. Nothing is downloaded: each borrows packages from
the tests' own environment, through a path that does not lead to the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
SITE_PACKAGES = Path(sysconfig.get_path("purelib"))


def run(*command, cwd=None, **environment):
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PYTHONPATH", "LAYERBOARD_", "GIT_"))
    }
    done = subprocess.run(
        command, cwd=cwd, env=inherited | environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Environment:
    def __init__(self, folder, borrowed, source, **environment):
        venv.create(folder, symlinks=True)
        self.folder = folder
        (own,) = folder.glob("lib/*/site-packages")
        (own / "borrowed.pth").write_text(f"{borrowed}\n")
        pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install"]
        offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
        run(*pip, *offline, "--ignore-installed", source, cwd=folder, **environment)

    def python(self, code, **environment):
        return run(self.folder / "bin/python", "-c", code, **environment)

    def layerboard(self, *arguments):
        return run(self.folder / "bin/layerboard", *arguments)


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """The working tree as it would be committed, in a repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    unwanted = shutil.ignore_patterns(".git", ".venv*", ".*_cache", "__pycache__", "logs")
    shutil.copytree(ROOT, folder, ignore=unwanted, symlinks=True, dirs_exist_ok=True)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in ("init", "add --all", "commit --no-gpg-sign -m test", "clean -dxf"):
        run(*git, *command.split(), cwd=folder)
    return folder


@pytest.fixture(scope="session")
def wheel(repository, tmp_path_factory):
    """Built from the source archive, so that is checked too."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(scope="session")
def from_wheel(wheel, tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("wheel"), SITE_PACKAGES, wheel)


@pytest.fixture(scope="session")
def from_git_without_a_compiler(repository, tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("git"), f"git+{repository.as_uri()}"
    return Environment(folder, SITE_PACKAGES, source, CC=str(folder / "no-compiler"))


@pytest.fixture(scope="session")
def bare(wheel, tmp_path_factory):
    """The wheel and its required dependencies, and nothing else."""
    borrowed = tmp_path_factory.mktemp("required")
    environment = Environment(tmp_path_factory.mktemp("bare"), borrowed, wheel)
    (installed,) = environment.folder.glob("lib/*/site-packages/layerboard-*.dist-info")
    needed = [metadata.Distribution.at(installed)]
    for distribution in needed:
        for requirement in map(Requirement, distribution.requires or ()):
            if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
                needed.append(metadata.distribution(requirement.name))
    tops = {
        file.parts[:2] if file.parts[0] == "google" else file.parts[:1]
        for distribution in needed[1:]
        for file in distribution.files
    }
    for parts in tops - {("..",)}:
        link = borrowed.joinpath(*parts)
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(SITE_PACKAGES.joinpath(*parts))
    return environment
