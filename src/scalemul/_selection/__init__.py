"""From a problem to a kernel. Nothing here needs a GPU or takes a timing."""
