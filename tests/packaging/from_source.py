"""The installs in which the user compiles. They take minutes, so they run only when this file is named."""

import pytest

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1800)]


def test_the_sdist_runs_the_demo_for_a_bare_user(user, sdist):
    user.install(user.give(sdist))
    user.assert_bare_and_working()


def test_a_git_url_runs_the_demo_for_a_bare_user(user, repository):
    user.install(f"git+{user.give(repository).as_uri()}")
    user.assert_bare_and_working()
