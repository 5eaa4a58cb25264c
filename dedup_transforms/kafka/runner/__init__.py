"""The parts of a job whose keys are in the shards of a runner. They import no Beam."""
