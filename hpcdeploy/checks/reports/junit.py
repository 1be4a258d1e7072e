"""JUnit XML, for CI. Each check is one test case, so that its name is the same from run to run."""

from datetime import UTC, datetime
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from hpcdeploy.agent.health.result import Result
from hpcdeploy.base.hostlist import fold
from hpcdeploy.checks.reports import Findings


def _line(result: Result) -> str:
    return " ".join(
        filter(
            None,
            (
                result.status.upper(),
                (f"{fold(result.hosts)}:" if result.hosts else ""),
                result.message,
                result.remedy,
            ),
        )
    )


def junit(findings: Findings) -> str:
    root = Element("testsuites")
    record = findings.record
    suite = SubElement(root, "testsuite", name=record.cluster)
    for check in dict.fromkeys(result.id for result in findings.results):
        own = [result for result in findings.worst_first() if result.id == check]
        case = SubElement(
            suite, "testcase", classname=f"{record.cluster}.{check.partition('.')[0]}", name=check
        )
        if failed := [_line(result) for result in own if findings.fails(result)]:
            SubElement(case, "failure", message=failed[0]).text = "\n".join(failed)
        elif all(result.status == "skip" for result in own):
            SubElement(case, "skipped", message=own[0].message)
        SubElement(case, "system-out").text = "\n".join(map(_line, own))
    for name, path in (
        ("tests", "testcase"),
        ("failures", "*/failure"),
        ("errors", "*/error"),
        ("skipped", "*/skipped"),
    ):
        suite.set(name, str(len(suite.findall(path))))
    suite.set("timestamp", f"{datetime.fromtimestamp(record.time, UTC):%Y-%m-%dT%H:%M:%S}")
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, "unicode")}\n'
