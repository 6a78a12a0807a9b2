"""Readers of input formats. Each returns `AnnotatedImage`s, and `dirl.data.formats.listing` selects the reader."""
