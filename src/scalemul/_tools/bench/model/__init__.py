"""`scalemul bench --suite model`: a whole language model, against itself in BF16."""
