"""Tables with a site column: one fit against boosted trees and mixed models, on the same rows and columns.

python -m benchmarks.sites DATA WORK [--parts ...] [--methods ...] [--sets ...]

DATA holds NAME.csv for each set, with the site in the first column, `task`, and the target in the last, `target`.
Counts may have a column `exposure`. extra/NAME.csv has the same rows in the same order, and holds what is no feature:
`day` for parkinsons, and the five published folds as `test_fold` for wages and `fold` for insteval and spotify.
WORK gets one file per result, so an interrupted run resumes.

The error is the squared error, the log loss or the Poisson deviance, over all test rows. Times are CPU seconds of one
thread.
"""
