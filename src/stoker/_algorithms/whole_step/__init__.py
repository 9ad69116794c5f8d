"""`compile="step"`: forward, backward, the finite check and the update as one compiled graph."""
