"""`moe compare`: runs side by side, at equal budgets. See docs/experiments.md."""
