"""Under `tune=True`: getting batches to the step sooner, in ways that change none of them."""
