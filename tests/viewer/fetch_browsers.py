"""Finds the browsers of the tests, and fetches a missing one into `.browser`.

Nothing outside that folder is changed, and no step needs root. `make test` runs this module.
"""

import asyncio
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

FOLDER = Path(__file__).parents[2] / ".browser"
_CONDA, _DEBIAN, _PLAYWRIGHT = FOLDER / "firefox", FOLDER / "debian", FOLDER / "playwright"
# The browsers leave these libraries and fonts to the system, and a server has none of them.
_LINUX = ["gtk3", "alsa-lib", "dbus", "nss", "libgbm", "xorg-libxtst", "fonts-conda-forge"]


def find(name):
    """The browser's program and the environment that it needs, or None."""
    if path := os.environ.get(name.upper()) or (name == "chromium" and shutil.which(name)):
        return path, dict(os.environ)
    debian = _DEBIAN / "usr/lib" / (sysconfig.get_config_var("MULTIARCH") or "")
    places = {
        "firefox": [(_CONDA, "bin/FirefoxApp/**/firefox", [_CONDA / "lib"])],
        "chromium": [
            (_DEBIAN, "usr/lib/chromium/chromium", [debian, debian / "pulseaudio"]),
            (_PLAYWRIGHT, "*/*/*headless?shell", [_CONDA / "lib"]),
        ],
    }
    for folder, pattern, libraries in places[name]:
        if (folder / "ready").exists() and (path := next(folder.glob(pattern), None)):
            environment = {"LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries))}
            if not Path("/etc/fonts").exists():
                environment["FONTCONFIG_PATH"] = str(_CONDA / "etc/fonts")
            return str(path), os.environ | environment
    return None


def _firefox_from_conda_forge(downloads):
    import rattler

    async def install():
        records = await rattler.solve(
            ["conda-forge"],
            ["firefox 157.*", *(_LINUX if sys.platform == "linux" else ())],
            gateway=rattler.Gateway(cache_dir=downloads),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(
            records, _CONDA, cache_dir=downloads, execute_link_scripts=True, show_progress=False
        )

    asyncio.run(install())
    return _CONDA


def _chromium_from_debian(downloads):
    """Its packages, and those that the system lacks for it, are unpacked and not installed."""
    for part in ("lists", "archives"):
        (downloads / part / "partial").mkdir(parents=True)
    options = [f"Dir::State::lists={downloads}/lists", f"Dir::Cache={downloads}"]
    options += ["Debug::NoLocking=1", "APT::Sandbox::User=root"]
    apt = ["apt-get", "-qq", *(f"-o{each}" for each in options)]
    subprocess.run([*apt, "update"], check=True)
    wanted = ["--download-only", "--no-install-recommends", "--reinstall"]
    subprocess.run([*apt, "install", *wanted, "chromium", "chromium-common"], check=True)
    for package in (downloads / "archives").glob("*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, _DEBIAN], check=True)
    return _DEBIAN


def _chromium_from_playwright(downloads):
    command = [sys.executable, "-m", "playwright", "install", "--only-shell", "chromium"]
    subprocess.run(command, check=True, env=os.environ | {"PLAYWRIGHT_BROWSERS_PATH": _PLAYWRIGHT})
    return _PLAYWRIGHT


def main():
    is_debian = sys.platform == "linux" and platform.freedesktop_os_release()["ID"] == "debian"
    fetchers = {
        "firefox": _firefox_from_conda_forge,
        "chromium": _chromium_from_debian if is_debian else _chromium_from_playwright,
    }
    for name, fetch in fetchers.items():
        if not find(name):
            print(f"Fetching {name} into {FOLDER}", flush=True)
            FOLDER.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=FOLDER) as downloads:
                (fetch(Path(downloads)) / "ready").touch()


if __name__ == "__main__":
    main()
