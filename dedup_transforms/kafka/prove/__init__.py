"""What works beside the job: a dry run, an audit, and a recovery of late records."""
