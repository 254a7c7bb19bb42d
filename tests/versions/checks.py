"""A private name that a library has changed turns a check into "not run", which fails nothing else."""


def assert_all_passed(report, *wanted):
    statuses = {check.name: check.status for check in report.checks}
    assert set(statuses.values()) == {"passed"}, report.checks
    assert set(wanted) <= statuses.keys(), report.checks
