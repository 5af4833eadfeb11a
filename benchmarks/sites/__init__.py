"""Tables with a site column: one `fit` against boosted trees and a linear mixed model, on the same rows.

python -m benchmarks.sites DATA WORK [--parts ...] [--methods ...] [--sets ...]

DATA holds NAME.csv for each set, with the site in the first column, `task`, and the target in the last, `target`.
extra/NAME.csv has the same rows in the same order, and holds what is no feature: `day` for parkinsons and `test_fold`
(1 to 5) for wages. WORK gets the cases as CSV, our runs, and one file per result, so an interrupted run resumes.

The error is the squared error in units of the training variance, or the log loss, over all test rows. Validation rows
stop the training and choose the setting; no method refits on them. Times are CPU seconds of one thread.
"""
