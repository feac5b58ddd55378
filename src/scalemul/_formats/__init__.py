"""How numbers are stored: elements, scale blocks, and one format for each role of an op."""
