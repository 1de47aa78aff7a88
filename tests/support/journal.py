"""A pytest plugin that tells gpu-check of each test as it starts and ends. It stops after a failure, which may have
spoilt the CUDA context, and leaves out those that an earlier process has finished."""

import json
import sys
from pathlib import Path

import pytest

from gpu_check.suite import MARK

LAST_LINES = 40


def pytest_addoption(parser):
    parser.addoption("--finished", type=Path, help="A JSON list of the tests to leave out.")
    parser.addoption("--shard", default="0/1", help="INDEX/COUNT: one of several equal runs of the tests.")


def pytest_configure(config):
    config.option.continue_on_collection_errors = True
    config.pluginmanager.register(Journal(config))


class Journal:
    def __init__(self, config):
        self.finished = set(json.loads(config.getoption("--finished").read_bytes()))
        self.index, self.count = map(int, config.getoption("--shard").split("/"))
        self.reports = []

    def say(self, **entry):
        print(f"\n{MARK}{json.dumps(entry)}", file=sys.__stdout__, flush=True)

    def pytest_collectreport(self, report):
        if report.failed and report.nodeid not in self.finished and self.index == 0:
            outcome = "NOT_RUN" if "ModuleNotFoundError" in report.longreprtext else "FAILED"
            self.say(test=report.nodeid, outcome=outcome, detail=last_lines(report.longreprtext))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        own = items[len(items) * self.index // self.count : len(items) * (self.index + 1) // self.count]
        items[:] = [item for item in own if item.nodeid not in self.finished]

    def pytest_collection_finish(self, session):
        self.session = session
        self.say(waiting=[item.nodeid for item in session.items])

    def pytest_runtest_logstart(self, nodeid):
        self.reports = []
        self.say(test=nodeid)

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)

    def pytest_runtest_logfinish(self, nodeid):
        if failed := [report for report in self.reports if report.failed]:
            self.say(test=nodeid, outcome="FAILED", detail=last_lines(failed[0].longreprtext + failed[0].capstderr))
            self.session.shouldstop = "The context may be spoilt."
        elif skipped := [report for report in self.reports if report.skipped]:
            self.say(test=nodeid, outcome="NOT_RUN", detail=skipped[0].longrepr[-1])
        else:
            self.say(test=nodeid, outcome="PASSED", detail="")


def last_lines(text):
    return "\n".join(text.splitlines()[-LAST_LINES:])
