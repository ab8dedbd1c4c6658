"""The data model of least squares: inputs, summary statistics and results."""
