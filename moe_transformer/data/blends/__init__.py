"""Several problems for one model: within each batch as a blend, or by turns as a mixture."""
