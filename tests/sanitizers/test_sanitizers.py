"""That a sanitized run notices. `make test-sanitizers` is what runs the suites."""

import pytest

from .runner import HERE, run


@pytest.mark.heavy
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("name", "fault"), [("address", "heap-use-after-free"), ("thread", "data race")])
def test_a_fault_in_a_child_that_no_test_notices_is_reported(name, fault):
    code, reports = run(name, [f"{HERE}/planted.py::test_{name}", "-k", "uvloop"])
    assert code == 0
    assert any(fault in report and "kvflow::" in report for report in reports), reports
