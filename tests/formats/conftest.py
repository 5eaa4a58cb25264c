from tests.files.conftest import _in_scratch_folder, dedup, refusal, sizes  # noqa: F401
