"""A logger's folder, in the three parts from which Lightning builds the checkpoint folder."""

import os
import re
from dataclasses import dataclass

from layerboard.storage import files, stalls
from layerboard.storage.folders import default_folder, unused

STOCK_NAME = "lightning_logs"


@dataclass
class Layout:
    save_dir: str
    name: str
    # None until it is first needed: every rank makes a logger, but not at the same moment.
    chosen_version: int | str | None
    sub_dir: str | None = None

    @classmethod
    def of(
        cls,
        logdir: str | None,
        save_dir: "str | os.PathLike[str] | None",
        name: str | None,
        version: int | str | None,
        sub_dir: "str | os.PathLike[str] | None",
    ) -> "Layout":
        stock = {"save_dir": save_dir, "version": version, "sub_dir": sub_dir}
        given = [key for key, value in stock.items() if value is not None]
        given += ["name"] * (name != STOCK_NAME)
        if logdir is not None and given:
            raise ValueError(
                f"logdir={logdir!r} names the run's folder, and so does {' with '.join(given)}. "
                "Pass logdir alone, or save_dir, name and version for Lightning's own layout."
            )
        if given:
            root = "logs" if save_dir is None else os.fspath(save_dir)
            return cls(root, name or "", version, None if sub_dir is None else os.fspath(sub_dir))
        parent, folder = files.split(logdir or unused(default_folder(), _exists))
        if logdir and files.is_remote(logdir) and not files.is_remote(parent):  # a bare bucket
            parent, folder = logdir, ""
        return cls(parent, "", folder)

    @property
    def root_dir(self) -> str:
        return files.join(self.save_dir, self.name)

    @property
    def version(self) -> int | str:
        if self.chosen_version is None:
            taken = files.subfolders(files.checked_folder(self.root_dir or "."))
            numbers = (re.fullmatch(r"version_([0-9]+)", name) for name in taken)
            self.chosen_version = max((int(each[1]) for each in numbers if each), default=-1) + 1
        return self.chosen_version

    @property
    def log_dir(self) -> str:
        version = self.version if isinstance(self.version, str) else f"version_{self.version}"
        path = files.join(self.root_dir, version, *filter(None, [self.sub_dir]))
        return os.path.expanduser(os.path.expandvars(path))


def _exists(folder: str) -> bool:
    try:
        return stalls.ask(folder, lambda: os.path.exists(folder))
    except TimeoutError:  # the run will get a folder of its own inside it
        return False
