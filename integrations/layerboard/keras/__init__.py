"""Keras 3 on any backend, and Keras 2: `model.fit(x, y, callbacks=[Board()])`."""

from layerboard.keras.board import Board

__all__ = ["Board"]
