"""The Layers tab, the report and the notebook display: one front end, in `static`, fed three ways.

`views` answers the page's questions about a run. `plugin` serves the answers inside TensorBoard,
and `page` packs them into one file with the front end.
"""

__all__: list[str] = []
