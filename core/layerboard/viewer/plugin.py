"""The Layers tab, as a TensorBoard plugin."""

import contextlib
import gzip
import threading
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from tensorboard import errors
from tensorboard.backend.event_processing import data_ingester
from tensorboard.backend.http_util import Respond
from tensorboard.plugins.base_plugin import FrontendMetadata, TBPlugin
from werkzeug.wrappers import Request

from layerboard.format.version_1 import PLUGIN
from layerboard.viewer import wire
from layerboard.viewer.assets import STATIC, plotly_script
from layerboard.viewer.following import FollowedRun
from layerboard.viewer.logdir import Logdir
from layerboard.viewer.measures import MEASURES, measure_called
from layerboard.viewer.sweep import Sweep
from layerboard.viewer.views import Payload, catalogue

# A long run is diagnosed over several requests, so that its map is drawn first.
_DIAGNOSIS_SECONDS = 0.2
# And many runs are read over several, so that their table fills as they come.
_SURVEY_SECONDS = 0.5
_CURVE_POINTS = 1000
# How many histograms a click on a layer may read: a sample's are stored together.
_MOST_HISTOGRAMS = 300_000
_TYPES = {".js": "text/javascript", ".css": "text/css"}
_HOUR = 3600


class LayersPlugin(TBPlugin):  # type: ignore[misc]
    plugin_name = PLUGIN

    def __init__(self, context: Any) -> None:
        self._logdir = Logdir(_roots(context.flags))
        self._sweep = Sweep(self._logdir)
        threading.Thread(target=self._read_ahead, name="layerboard", daemon=True).start()

    def frontend_metadata(self) -> Any:
        return FrontendMetadata(es_module_path="/static/tensorboard.js", tab_name="Layers")

    def is_active(self) -> bool:
        return False  # TensorBoard turns the tab on by itself, once it meets our records

    def get_plugin_apps(self) -> dict[str, Any]:
        static = (path for path in STATIC.iterdir() if path.suffix in _TYPES)
        handlers: dict[str, Callable[[Request], Any]] = {
            "/plotly.js": _serve_plotly,
            **{f"/static/{path.name}": partial(_serve_file, path) for path in static},
            "/catalogue": partial(_answer, self._catalogue),
            "/runs": partial(_answer, lambda request: self._sweep.survey(_SURVEY_SECONDS)),
            "/overview": partial(_answer, self._overview),
            "/measure": partial(_answer, self._measure),
            "/layer": partial(_answer, self._layer),
            "/training": partial(_answer, self._training),
        }
        return {route: Request.application(handler) for route, handler in handlers.items()}

    def _read_ahead(self) -> None:
        """Have the likeliest run ready for the first visit, which will report any failure."""
        with contextlib.suppress(Exception):
            if (name := self._logdir.newest_of_ours()) and (run := self._logdir.run(name)):
                _gzipped_plotly()
                run.views().measure("gradients")

    def _catalogue(self, request: Request) -> Payload:
        runs = list(self._logdir.folders())
        wanted = request.args.get("run")
        # The search for the newest run lists every folder, which is slow in a remote store.
        is_sought = wanted not in runs and request.args.get("name") != "any"
        first = self._logdir.newest_of_ours() if is_sought else wanted if wanted in runs else None
        return catalogue(runs, first or next(iter(runs), None), ", ".join(self._logdir.roots))

    def _overview(self, request: Request) -> Payload:
        return self._run(request).overview(_DIAGNOSIS_SECONDS)

    def _measure(self, request: Request) -> Payload:
        if not measure_called(name := request.args.get("name", "")):
            raise errors.InvalidArgumentError(f"name is one of {list(MEASURES)}, not {name!r}")
        return self._run(request).views().measure(name)

    def _layer(self, request: Request) -> Payload | None:
        run, name = self._run(request), request.args.get("name", "")
        return run.views().details([name], run.findings, _MOST_HISTOGRAMS).get(name)

    def _training(self, request: Request) -> Payload:
        run = self._run(request)
        return run.views().training(run.findings, _MOST_HISTOGRAMS, _CURVE_POINTS)

    def _run(self, request: Request) -> FollowedRun:
        name = request.args.get("run", "")
        if run := self._logdir.run(name):
            return run
        raise errors.NotFoundError(f"there is no run named {name!r}")


def _roots(flags: Any) -> dict[str, str | None]:
    if flags.logdir:
        return {flags.logdir: None}
    # If a release lacks this name, the loader says so, and TensorBoard starts without our tab.
    return dict(data_ingester._parse_event_files_spec(flags.logdir_spec or None))  # noqa: SLF001


def _answer(question: Callable[[Request], object], request: Request) -> Any:
    try:
        payload = wire.encode(question(request))
    except errors.PublicError:
        raise
    except Exception as error:
        return Respond(request, f"{type(error).__name__}: {error}", "text/plain", code=500)
    return Respond(request, gzip.compress(payload, 1), "application/json", content_encoding="gzip")


def _serve_file(path: Path, request: Request) -> Any:
    return Respond(request, path.read_bytes(), _TYPES[path.suffix])


def _serve_plotly(request: Request) -> Any:
    try:
        script = _gzipped_plotly()
    except (ModuleNotFoundError, OSError) as error:
        raise errors.NotFoundError(str(error)) from error
    return Respond(request, script, _TYPES[".js"], expires=_HOUR, content_encoding="gzip")


@cache
def _gzipped_plotly() -> bytes:
    return gzip.compress(plotly_script(), 1)
