import pytest

pytest.register_assert_rewrite(
    "tests.support",
    "tests.fake",
    "tests.lab.harness",
    "tests.lab.jobs",
    "tests.install.images",
    "tests.lab.saved_site",
)
