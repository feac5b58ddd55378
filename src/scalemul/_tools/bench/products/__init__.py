"""The products: `linear` on one format, against its rivals."""
