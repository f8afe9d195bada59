"""`corral`, but it is killed right after the commit of one checkpoint.

Usage: python -m tests.workflows.crashing WORKFLOW STEP ARGUMENTS...
With the step "accepted" it runs no job of that workflow, and leaves the killing to the test.
"""

import os
import signal
import sys

from corral.app.cli import main
from corral.store import jobs
from corral.store.database import Database

if __name__ == "__main__":
    workflow, step = sys.argv[1:3]
    save, claim, commit_queued = jobs.save, jobs.claim, Database._commit_queued
    reached = []

    def watched_save(tx, job):
        save(tx, job)
        if job.workflow == workflow and job.steps[step].state == "succeeded":
            reached.append(job)

    def commit_then_die(database):
        commit_queued(database)
        if reached:
            os.kill(os.getpid(), signal.SIGKILL)

    def claim_others(tx, job_id, holder):
        return None if jobs.require(tx, job_id).workflow == workflow else claim(tx, job_id, holder)

    if step == "accepted":
        jobs.claim = claim_others
    else:
        jobs.save, Database._commit_queued = watched_save, commit_then_die
    main(sys.argv[3:])
