"""Why a Kafka job stops."""


class JobError(RuntimeError):
    """Going on could lose or double a record. The message says what to do."""


class Fenced(JobError):
    def __str__(self) -> str:
        return (
            "this writer was fenced: another job may be running on the same outputs, or this worker was"
            " frozen and has been replaced"
        )


class FailedTrial(JobError):
    """The first records say that a setting is wrong."""


class TooLarge(JobError):
    """A record, or a batch, does not fit its topic. So its transaction is not committed."""


class Interrupted(RuntimeError):
    """Kafka failed a call, perhaps half done. Starting again from the last commit is safe."""
