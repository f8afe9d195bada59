"""From an image's URL to its pixels and its tokens.

`decoding` and `processors` load NumPy and Pillow, so they are imported on the first image and not at start-up.
"""
