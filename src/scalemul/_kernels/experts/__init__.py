"""The expert layer: the passes around its two grouped products, and what joins them."""
