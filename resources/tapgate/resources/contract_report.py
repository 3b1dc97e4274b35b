"""The `contract` check's report, as Markdown."""

import shlex
from collections.abc import Iterator

from tapgate.core.report import Breach
from tapgate.core.settings import Mode
from tapgate.resources.findings import Findings
from tapgate.resources.markdown import code, code_cell, table

_BREACHES_SHOWN = 20
_SAMPLES_SHOWN = 3
_CHARACTERS_SHOWN = 300

_REMEDIES = {
    "tables": "add the table to the contract",
    "columns": "add the field to the contract, or `exclude` it",
    "types": "mend the value at the source, or let `types` evolve",
    "rules": "mend the value at the source, or loosen the rule",
    "key": "mend the key at the source, or choose other `keys`",
    "malformed": "make the tap print only Singer messages on stdout",
    "unloadable": "mend the value at the source, or `exclude` the field",
    "limit": "raise the setting under `limits`",
}


def _headline(findings: Findings) -> str:
    if findings.failure:
        return code(findings.failure)
    report = findings.report
    found = {
        "Kept aside": report.kept_aside,
        "Trimmed": report.trimmed,
        "Violations": report.breaches.total(),
        "Lines of no stream kept aside": findings.unreadable_lines,
    }
    said = [f"{what}: {count:,}." for what, count in found.items() if count]
    if not said:
        said = ["No bad record is kept." if findings.stored else "Every record kept the contract."]
    if not findings.stored and (findings.still_kept or 0) > report.bad:
        said.append(f"Still kept, of all runs: {findings.still_kept:,}.")
    return " ".join(said)


def contract_report(findings: Findings) -> str:
    scope = "In the destination now." if findings.stored else f"Records read: {findings.report.read:,}."
    return "\n\n".join([f"{scope} {_headline(findings)}", *_violations(findings), *_next_step(findings)])


def _violations(findings: Findings) -> Iterator[str]:
    report = findings.report
    shown = report.breaches.most_common(_BREACHES_SHOWN)
    if not shown:
        return
    rows = [
        [
            code_cell(_short(breach.field)) or "(record)",
            breach.reason + (f": {code_cell(breach.keyword)}" if breach.keyword else ""),
            f"{count:,}",
            findings.modes.get(breach.reason, "") if breach.reason in report.contract.modes else "always kept aside",
        ]
        for breach, count in shown
    ]
    yield table(["Field", "Reason", "Records", "Mode"], rows)
    if (more := len(report.breaches) - len(shown)) > 0:
        yield f"And {more:,} more."
    if samples := [line for breach, _ in shown for line in _samples(findings, breach)]:
        yield "**Samples**"
        yield "\n".join(samples)


def _samples(findings: Findings, breach: Breach) -> Iterator[str]:
    for key, message in findings.report.samples.get(breach, [])[:_SAMPLES_SHOWN]:
        yield "- " + " ".join(code(_short(text)) for text in (key, message) if text)


def _next_step(findings: Findings) -> Iterator[str]:
    report, source = findings.report, findings.source
    has_kept = report.bad or findings.still_kept
    if findings.is_clean and not has_kept:
        return
    reasons = {breach.reason for breach in report.breaches} | ({"malformed"} if findings.unreadable_lines else set())
    remedies = [f"For `{reason}`, {remedy}." for reason, remedy in _REMEDIES.items() if reason in reasons]
    steps = [" ".join(remedies) or "Mend the cause, at the source or in the contract."]
    if source is None:
        if has_kept:
            steps.insert(0, f"See the rows in {code(f'{findings.dataset}._tapgate_bad_records')}.")
        steps.append("Materialize the asset again.")
    elif has_kept or findings.unreadable_lines:
        which = shlex.join([source] if findings.unreadable_lines else [source, "--stream", report.stream])
        steps.insert(0, f"See the records: {code(f'tapgate bad-records list {which}')}")
        if findings.stopped:
            steps.append("Sync again. The stopped run stored no row and moved no bookmark.")
        elif has_kept:
            command = code(f"tapgate bad-records replay {which}")
            steps.append(f"Load them: {command}\n\nThe job `{source}_replay` does the same.")
    if not has_kept and "rules" in reasons and findings.modes.get("rules") is Mode.EVOLVE:
        steps.append("These records are loaded. To keep such records aside, set `rules: freeze-and-discard`.")
    yield "**Next step**"
    yield "\n".join(f"{number}. {step}" for number, step in enumerate(steps, 1))


def _short(text: str) -> str:
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]}…"
