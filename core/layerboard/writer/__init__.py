"""`Writer`, and what its rarer methods need."""

from layerboard.writer.writer import SessionWriter, Writer

__all__ = ["SessionWriter", "Writer"]
