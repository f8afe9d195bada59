"""From an image's URL to its pixels and its tokens.

Only `base`, `cache`, `placing` and `sources` may be imported at start: the rest load NumPy and Pillow.
"""
