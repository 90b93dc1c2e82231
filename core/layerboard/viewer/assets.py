"""The front end's files, and the charting script that the `plotly` package ships."""

from importlib.util import find_spec
from pathlib import Path

from layerboard.notices import needs

STATIC = Path(__file__).with_name("static")


def plotly_script() -> bytes:
    with needs("viewer", "plotly"):
        spec = find_spec("plotly")  # importing it would take a while, and serve no purpose
        if spec is None or spec.origin is None:
            raise ModuleNotFoundError(name="plotly")
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_bytes()
