"""`scalemul bench --suite training`: a layer's forward and backward passes, against BF16."""
