"""`scalemul bench --suite attention`: the attention ops and rope, against PyTorch."""
