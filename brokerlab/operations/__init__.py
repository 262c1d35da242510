"""Running a pipeline: watching, metrics, job status, schedules and autoscaling. The library imports none of it."""
