"""`compile="step"`: forward, backward and the finite check as one graph, then a fused update."""
