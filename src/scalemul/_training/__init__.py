"""Low-precision training: the recipes, the three products of a layer, and their autograd."""
