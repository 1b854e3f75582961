"""Tensors, layouts, and the plan between two layouts. Import the public names from `kvflow`."""
