"""Weights for a few wide rows, such as workers' gradients, from their Gram matrices at this step and earlier ones."""
