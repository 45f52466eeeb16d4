"""What every estimator needs: reading input, the working sample, results, row blocks and products."""
