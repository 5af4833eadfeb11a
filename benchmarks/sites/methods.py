"""Any method on one case."""

import time

import numpy as np

from benchmarks.sites.case import Case, keep
from benchmarks.sites.files import Job, Result
from benchmarks.sites.ours import Run
from benchmarks.sites.peers import PEERS


def evaluate(job: Job, case: Case) -> tuple[Result, np.ndarray]:
    """The result, and the predictions for the test rows. `cpu_seconds` covers tuning, training and predicting."""
    keep(case.rows, job.case_file())
    if job.method in PEERS:
        start = time.process_time()
        predict, setting, tried = PEERS[job.method].tune(case, job.seconds)
        fitted = time.process_time()
        val, test = predict(case.side("val")), predict(case.side("test"))
        fitting, predicting = fitted - start, time.process_time() - fitted
        details = {"setting": setting, "settings_tried": tried}
    elif job.method == "separate":
        from benchmarks.sites.separate import fit_and_predict  # late, so that the peers run without torch

        start = time.process_time()
        val, test = fit_and_predict(case, job.case_file())
        fitting, predicting, details = time.process_time() - start, 0.0, {}
    else:
        run = Run(job.run_folder)
        fitting, details = run.fit(case, job.method), {}
        val, test, predicting = run.predict_held_out(case)
    times = {"cpu_seconds": fitting + predicting, "fit_seconds": fitting, "predict_seconds": predicting}
    return times | details | case.score(val, test), test
