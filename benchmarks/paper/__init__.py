"""The experiment of "Multi-task Bias-Variance Trade-off Through Functional Constraints". See docs/results.md."""
