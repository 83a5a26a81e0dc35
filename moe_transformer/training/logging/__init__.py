"""What a run reports: metrics.jsonl, the progress bar, wandb and profiles."""
