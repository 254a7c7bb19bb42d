"""A private name that a library has changed turns a check into "not run", which fails nothing else."""


def assert_all_passed(report, *wanted):
    statuses = {check.name: check.status for check in report.checks}
    assert "not run" not in statuses.values(), report.checks
    assert all(statuses.get(name) == "passed" for name in wanted), report.checks
