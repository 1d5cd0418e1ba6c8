"""The Tensor and its storage."""

from phloem._tensor.tensor import restore

restore.__module__ = __name__  # pickles of format 1 name `phloem._tensor.restore`
