"""JUnit XML: a suite is a test suite, and each script a test case."""

import re
from collections.abc import Mapping
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from nemo_rl.suites.manifest import Manifest
from nemo_rl.tracking.history import Run

# XML cannot hold these even as escapes, and a log's colours are among them.
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_ELEMENTS = {"failed": "failure", "unfinished": "error"}


def write_junit(path: Path, manifest: Manifest, runs: list[Run], seconds: Mapping[str, float]) -> None:
    statuses = [run.status for run in runs]
    root = Element("testsuites")
    totals = {"tests": len(runs), "failures": statuses.count("failed"), "errors": statuses.count("unfinished")}
    suite = _add(root, "testsuite", name=manifest.suite, timestamp=manifest.started, time=sum(seconds.values()))
    suite.attrib |= {name: str(count) for name, count in totals.items()}
    _add(_add(suite, "properties"), "property", name="commit", value=manifest.commit)
    for run in runs:
        case = _add(suite, "testcase", classname=manifest.suite, name=run.recipe, time=seconds[run.recipe])
        if run.status in _ELEMENTS:
            _add(case, _ELEMENTS[run.status], run.error, message=run.error.partition("\n")[0])
        checks = (f"{'PASS' if check.passed else 'FAIL'}  {check.expression}   [{check.value}]" for check in run.checks)
        _add(case, "system-out", "\n".join(checks))
    indent(root)
    path.parent.mkdir(parents=True, exist_ok=True)
    ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)


def _add(parent: Element, tag: str, text: str = "", **attributes: object) -> Element:
    element = SubElement(parent, tag, {name: _FORBIDDEN.sub("\ufffd", str(v)) for name, v in attributes.items()})
    element.text = _FORBIDDEN.sub("\ufffd", text)
    return element
